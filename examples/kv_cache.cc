// A prefill process hands paged KV caches to a decode process. The decode process aborts one
// request while its pages are being written, and gives the same pages to the next.
//
//   kv_cache [DEVICE]
#include <fenceline/fenceline.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <iostream>
#include <numeric>
#include <string>
#include <vector>

namespace {

namespace rpc = fenceline::rpc;
namespace transfer = fenceline::transfer;
using namespace std::chrono_literals;

constexpr size_t kPageBytes = 64 << 10;
constexpr uint32_t kPages = 512;

// Each request names a letter to fill the cache with, and carries the ticket for its pages.
void Prefill(const std::string& device, int decode_address_pipe) {
  std::string decode(64, '\0');
  decode.resize(std::max<ssize_t>(read(decode_address_pipe, decode.data(), decode.size()), 0));
  fenceline::Engine engine = fenceline::Open(device).value();
  std::vector<char> cache(kPages * kPageBytes);
  const fenceline::Memory memory = engine.Register(cache.data(), cache.size()).value();
  transfer::Agent agent = transfer::Agent::Start(engine).value();
  rpc::Client scheduler =
      rpc::Client::Connect(engine, {.shards = {decode}, .response_bytes = 4096}).value();
  std::vector<uint32_t> pages(kPages);
  std::iota(pages.begin(), pages.end(), 0);
  const std::vector<transfer::Block> blocks = transfer::Pages(kPageBytes, pages, pages).value();

  while (true) {
    const rpc::Answer next = scheduler.Invoke({.timeout = 1min});
    if (next.data.empty()) return;
    const std::string_view letter = next.text().substr(0, 1);
    std::ranges::fill(cache, letter.front());
    const transfer::Segment lent = agent.Open(decode, next.text().substr(1)).value();
    const transfer::Report report = agent.Run(
        {.memory = &memory, .segment = &lent, .blocks = blocks, .timeout = 1min, .notify = letter});
    std::cout << "prefill: request " << letter << ": " << ToString(report.status.code()) << '\n'
              << std::flush;
  }
}

bool Decode(const std::string& device, int address_pipe, pid_t prefill) {
  fenceline::Engine engine = fenceline::Open(device).value();
  std::vector<char> cache(size_t{2} * kPages * kPageBytes);
  const fenceline::Memory memory = engine.Register(cache.data(), cache.size()).value();
  std::string arrived;
  const auto on_notification = [&](const auto& news) { arrived = news.payload.text(); };
  transfer::Agent agent =
      transfer::Agent::Start(engine, {.on_notification = on_notification}).value();
  std::optional<rpc::Request> asking;
  const rpc::Server scheduler = rpc::Server::Start(engine, {}, [&](rpc::Request request) {
                                  asking = std::move(request);
                                }).value();
  const std::string address = engine.Listen("127.0.0.1:0").value();
  if (write(address_pipe, address.data(), address.size()) < 0) return false;
  const auto schedule = [&](const std::string& request) {
    if (engine.RunUntil([&] { return asking.has_value(); }, 1min))
      (void)std::exchange(asking, {})->Reply(request);
  };

  std::vector<uint32_t> pages(kPages);  // Every other one, as an allocator might have them free.
  for (uint32_t page = 0; page < kPages; ++page) pages[page] = 2 * page;
  const auto count = [&](char letter) { return std::ranges::count(cache, letter) / kPageBytes; };

  transfer::Exposure loan = agent.Lend(memory, kPageBytes, pages).value();
  schedule("A" + loan.name());
  engine.RunUntil([&] { return cache[0] == 'A'; }, 1min);
  bool safe = false;
  if (loan.TakeBack([&] { safe = true; }).ok()) engine.RunUntil([&] { return safe; });
  std::cout << "decode: aborted request A after " << count('A') << " of " << kPages << " pages\n";

  // No timer and no second registration: the pages are safe, so the next request has them.
  loan = agent.Lend(memory, kPageBytes, pages).value();
  schedule("B" + loan.name());
  engine.RunUntil([&] { return arrived == "B"; }, 1min);
  schedule("");
  while (waitpid(prefill, nullptr, WNOHANG) == 0) engine.RunFor(10ms);
  std::cout << "decode: request B has " << count('B') << " pages, and " << count('A')
            << " are A's\n";
  return count('B') == kPages;
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string device = argc > 1 ? argv[1] : "";
  std::array<int, 2> ends{};
  if (pipe(ends.data()) != 0) return 1;
  const pid_t prefill = fork();
  close(ends[prefill == 0 ? 1 : 0]);
  if (prefill != 0) return Decode(device, ends[1], prefill) ? 0 : 1;
  Prefill(device, ends[0]);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
