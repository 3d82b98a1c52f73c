#include "checkpoint/batch_sender.h"

#include <algorithm>

#include "checkpoint/feed.h"

namespace fenceline::internal::checkpoint {

void BatchSender::Reset() {
  begun_.reset();
  aborter_.reset();
  writer_.reset();
  digest_.Take();
  for (Window* window : {&filling_, &compared_}) *window = {.storage = std::move(window->storage)};
}

void BatchSender::Begin(std::vector<Found> entries) {
  entries_ = std::move(entries);
  begun_ = caller_.Start(Call::kBatch, Encode(static_cast<uint32_t>(entries_.size())));
  stream_name_ = Encode(caller_.name(), caller_.serial());
}

void BatchSender::Finish() {
  if (!begun_) return;
  const Caller::Reply reply = caller_.Finish(*std::exchange(begun_, std::nullopt));
  Reader holdings(reply.text());
  files_.clear();
  uint64_t start = 0;
  for (const Found& found : entries_) {
    if (found.entry.kind != EntryKind::kFile) continue;
    holdings(files_.emplace_back(File{.found = &found, .start = start}).held);
    start += found.entry.size;
  }
  if (!holdings.complete()) ProtocolError();
  uint64_t last_size = 0;
  for (File& file : files_) {
    file.found->item->input ? void(last_size = SendInput(file)) : SendFile(file);
    task_.Update([&](api::Progress& progress) {
      ++progress.files;
      if (file.found->entry.size == kUnknownSize) progress.total_bytes += last_size;
    });
  }
  AskAboutWindow();
  SendMissing(compared_);
  if (writer_) Check(writer_->Close());
  aborter_.reset();
  writer_.reset();
  const std::string in_place = caller_.Ask(Call::kCommit, Encode(last_size));
  if (in_place.size() != files_.size()) ProtocolError();
  for (size_t i = 0; i < files_.size() && on_change_; ++i) {
    if (in_place[i] == 0)
      on_change_({.path = files_[i].found->entry.path, .bytes = files_[i].sent});
  }
}

void BatchSender::SendFile(File& file) {
  const uint64_t size = file.found->entry.size;
  SourceFile source = snapshot_.Open(*file.found);
  const stream::Writer::Fill fill = [&](uint64_t at, std::span<std::byte> part) {
    Status read = Caught([&] { source.Read(at - file.start, part); });
    digest_.Add(part);
    return read;
  };
  for (uint64_t offset = 0; offset < size; offset += kBlockBytes) {
    task_.CheckNotStopped();
    const size_t bytes = std::min(kBlockBytes, size - offset);
    if (offset + bytes <= file.held) {
      const std::span block = Reserve(bytes);
      source.Read(offset, block);
      source.AddToChecksum(Compare(file, offset, block));
    } else {
      Write(file, offset, bytes, fill);
      source.AddToChecksum(digest_.Take());
    }
  }
  snapshot_.Close(source, *file.found);
}

uint64_t BatchSender::SendInput(File& file) {
  has_read_input_ = true;
  for (uint64_t offset = 0;; offset += kBlockBytes) {
    const std::vector<std::byte> block = file.found->item->input->Next(task_);
    if (!block.empty() && offset + block.size() <= file.held) {
      const std::span copy = Reserve(block.size());
      std::ranges::copy(block, copy.begin());
      Compare(file, offset, copy);
    } else if (!block.empty()) {
      Write(file, offset, block);
    }
    if (block.size() < kBlockBytes) return offset + block.size();
  }
}

std::span<std::byte> BatchSender::Reserve(size_t bytes) {
  constexpr size_t kMostBlocks = 128;
  if (filling_.used + bytes > kMaxComparedBytes || filling_.blocks.size() == kMostBlocks)
    AskAboutWindow();
  // It never moves, and only the pages that are used are touched.
  filling_.storage.reserve(kMaxComparedBytes);
  filling_.storage.resize(std::max(filling_.storage.size(), filling_.used + bytes));
  return std::span(filling_.storage).subspan(filling_.used, bytes);
}

Digest BatchSender::Compare(File& file, uint64_t offset, Bytes block) {
  const Fingerprint print = Fingerprint::Of(block);
  Writer{filling_.request}(static_cast<uint32_t>(&file - files_.data()), offset,
                           static_cast<uint32_t>(block.size()), print.digest[0], print.digest[1],
                           print.sample);
  filling_.blocks.push_back({.file = &file, .offset = offset, .bytes = block});
  filling_.used += block.size();
  return print.digest;
}

void BatchSender::AskAboutWindow() {
  SendMissing(compared_);
  if (filling_.blocks.empty()) return;
  filling_.asked = caller_.Start(Call::kCompare, filling_.request);
  std::swap(filling_, compared_);
}

void BatchSender::SendMissing(Window& window) {
  if (!window.asked) return;
  const Caller::Reply reply = caller_.Finish(*std::exchange(window.asked, std::nullopt));
  if (reply.text().size() != window.blocks.size()) ProtocolError();
  uint64_t reused = 0;
  for (size_t i = 0; i < window.blocks.size(); ++i) {
    const auto& [file, offset, bytes] = window.blocks[i];
    reply.text()[i] != 0 ? void(reused += bytes.size()) : Write(*file, offset, bytes);
  }
  task_.Update([&](api::Progress& progress) { progress.bytes += reused; });
  window.used = 0;
  window.blocks.clear();
  window.request.clear();
}

void BatchSender::Write(File& file, uint64_t offset, Bytes block) {
  Write(file, offset, block.size(), [&](uint64_t at, std::span<std::byte> part) {
    std::ranges::copy(block.subspan(at - file.start - offset, part.size()), part.begin());
    return Status();
  });
}

void BatchSender::Write(File& file, uint64_t offset, size_t bytes,
                        const stream::Writer::Fill& fill) {
  if (!on_change_ && !writer_) {
    writer_ = source_.Open(stream_name_).value();
    aborter_.emplace(task_.stop_token(), [this] { writer_->Abort({Code::kCancelled, "stopped"}); });
  }
  if (writer_) Check(writer_->WriteAt(file.start + offset, bytes, fill));
  file.sent += bytes;
  task_.Update([&](api::Progress& progress) {
    progress.bytes += bytes;
    progress.bytes_sent += bytes;
  });
}

// The receiver ends the stream of a part that it has closed. Only a call can tell why.
void BatchSender::Check(const Status& of_stream) {
  task_.CheckNotStopped();
  if (of_stream.code() != Code::kStale) return Must(of_stream);
  caller_.Ask(Call::kAlive);
  throw StartOver();
}

}  // namespace fenceline::internal::checkpoint
