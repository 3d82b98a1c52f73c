#include "checkpoint/protocol.h"

#include <algorithm>
#include <cstring>

#include "transport/base/errors.h"

namespace fenceline::internal::checkpoint {

std::string EncodeHello(const Hello& hello) {
  std::string body =
      Encode(kCheckpointVersion, hello.role, hello.incarnation, hello.age.count(), hello.rank,
             hello.timeout.count(), hello.rank_timeout.count(), hello.name, hello.is_named);
  for (const std::string& pattern : hello.exclude) Writer{body}(pattern);
  return body;
}

Hello DecodeHello(std::string_view body) {
  CheckVersion(body, "sender");
  Reader reader(body);
  Hello hello;
  uint32_t version = 0;
  Duration::rep age = 0;
  Duration::rep timeout = 0;
  Duration::rep rank_timeout = 0;
  std::string_view text;
  reader(version, hello.role, hello.incarnation, age, hello.rank, timeout, rank_timeout, text,
         hello.is_named);
  hello.age = Duration(age);
  hello.timeout = Duration(timeout);
  hello.rank_timeout = Duration(rank_timeout);
  hello.name = text;
  while (reader.ok() && !reader.complete()) {
    reader(text);
    hello.exclude.emplace_back(text);
  }
  if (!reader.ok() || hello.role > Role::kFetcher) ProtocolError();
  if (!hello.name.empty()) RequirePlainName("the checkpoint's name", hello.name);
  return hello;
}

void CheckVersion(std::string_view hello, std::string_view peer) {
  uint32_t version = 1;  // Its Hello is empty.
  Reader{hello}(version);
  if (version == kCheckpointVersion) return;
  throw Error(Failure(Code::kRefused,
                      "the {} speaks version {} of the checkpoint protocol, not {}; use the same "
                      "release on both sides",
                      peer, version, kCheckpointVersion));
}

std::vector<Entry> DecodeEntries(std::string_view encoded) {
  std::vector<Entry> entries;
  for (Reader reader(encoded); !reader.complete();) {
    DecodeEntry(reader, entries.emplace_back());
    if (!reader.ok() || entries.size() > kMaxBatchEntries) ProtocolError();
    CheckEntry(entries.back());
  }
  return entries;
}

Fingerprint Fingerprint::Of(Bytes block) {
  Fingerprint print{.digest = DigestOf(block)};
  const Bytes middle = block.subspan(SampleOffset(block.size()));
  std::memcpy(&print.sample, middle.data(), std::min(middle.size(), sizeof print.sample));
  return print;
}

}  // namespace fenceline::internal::checkpoint
