#include "checkpoint/batch_fetcher.h"

#include <algorithm>

#include "transport/base/errors.h"

namespace fenceline::internal::checkpoint {
namespace {

// A block that arrives damaged this often will not arrive whole.
constexpr int kMostTries = 5;

}  // namespace

void BatchFetcher::Run() {
  for (uint32_t index = 0; index < files_.size(); ++index) {
    const uint64_t size = files_[index].entry->size;
    for (uint64_t offset = 0; offset < size; offset += kBlockBytes) {
      const auto bytes = static_cast<uint32_t>(std::min(kBlockBytes, size - offset));
      Add(offset + bytes <= files_[index].held ? to_compare_ : to_read_, {index, offset, bytes});
      while (in_flight_.size() >= Caller::kReadsInFlight) FinishOldest();
    }
  }
  Launch(to_compare_);
  while (!in_flight_.empty()) FinishOldest();
  Launch(to_read_);
  while (!in_flight_.empty()) FinishOldest();
}

void BatchFetcher::Add(Request& request, const Part::Block& block) {
  if (request.bytes + block.bytes > request.most_bytes || request.body.size() > kFullCallBytes)
    Launch(request);
  request.bytes += block.bytes;
  request.blocks.push_back(block);
  Writer{request.body}(files_[block.file].entry->path, block.offset, block.bytes);
}

void BatchFetcher::Launch(Request& request) {
  if (request.blocks.empty()) return;
  Request full = std::exchange(request, {request.call, request.most_bytes});
  if (full.call == Call::kRead && !target_.store) return Count(full);
  Caller::Asked asked = caller_.Start(full.call, full.body);
  in_flight_.emplace_back(std::move(full), std::move(asked));
}

void BatchFetcher::FinishOldest() {
  auto [request, asked] = std::move(in_flight_.front());
  in_flight_.pop_front();
  Caller::Reply reply = caller_.Finish(std::move(asked));
  if (request.call == Call::kDigests) return Compare(request, reply.text());
  for (int tries = 1; !Store(request, reply.text()); ++tries) {
    if (tries == kMostTries) {
      throw Error(Failure(Code::kUnavailable,
                          "{} arrived damaged {} times; test the path with `fenceline check`",
                          Quoted(files_[request.blocks.front().file].entry->path), tries));
    }
    reply = caller_.Finish(caller_.Start(request.call, request.body));
  }
  Count(request);
}

void BatchFetcher::Compare(Request& request, std::string_view answer) {
  Reader prints(answer);
  for (Part::Block& block : request.blocks)
    prints(block.print.digest[0], block.print.digest[1], block.print.sample);
  if (!prints.complete()) ProtocolError();
  const std::vector<bool> is_here = target_.reuse(request.blocks);
  uint64_t reused = 0;
  for (size_t i = 0; i < is_here.size(); ++i)
    is_here[i] ? void(reused += request.blocks[i].bytes) : Add(to_read_, request.blocks[i]);
  task_.Update([&](api::Progress& progress) { progress.bytes += reused; });
}

bool BatchFetcher::Store(const Request& request, std::string_view answer) const {
  if (answer.size() != sizeof(Digest) + request.bytes) ProtocolError();
  Bytes rest(answer.substr(sizeof(Digest)));
  if (!answer.starts_with(Bytes(DigestOf(rest)).text())) return false;
  for (const Part::Block& block : request.blocks) {
    target_.store(files_[block.file], block.offset, rest.first(block.bytes));
    rest = rest.subspan(block.bytes);
  }
  return true;
}

void BatchFetcher::Count(const Request& request) {
  for (const Part::Block& block : request.blocks) files_[block.file].fetched += block.bytes;
  task_.Update([&](api::Progress& progress) {
    progress.bytes += request.bytes;
    progress.bytes_sent += request.bytes;
  });
}

}  // namespace fenceline::internal::checkpoint
