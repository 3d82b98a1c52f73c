// Tickets and tokens, which users carry between processes. A live agent writes with any text, or
// with a damaged copy of a valid one. It is answered once, and reaches only the bytes that were
// lent.
#include <fenceline/token.h>

#include <algorithm>

#include "property_tests/fuzz/input.h"
#include "simulation/driver.h"
#include "transport/base/check.h"
#include "transport/token/text.h"
#include "transport/transfer/ticket.h"

namespace fenceline::internal {
namespace {

using namespace std::chrono_literals;

constexpr size_t kPageBytes = 64;

// Each edit is a place, how many bytes go there, and the piece that comes.
std::string Damaged(std::string text, std::string_view edits) {
  while (!edits.empty()) {
    const size_t at = NextByte(edits) % (text.size() + 1);
    const size_t gone = NextByte(edits);
    text.replace(at, gone, NextPiece(edits));
  }
  return text;
}

// The owner has four pages, and lends the middle two.
struct Pair {
  explicit Pair(std::string_view profile)
      : cluster(std::make_shared<ClusterDriver>(1, FindSimProfile(profile).value())) {}

  Engine Start(const char* machine) {
    return cluster->Start(machine, {.peer_timeout = 12ms, .log_level = LogLevel::kOff}, {}, Plan())
        .value();
  }

  void Check(const Status& submitted) {
    if (submitted.ok()) cluster->RunUntil([&] { return answers > 0; }, 20ms);
    FL_CHECK(answers == (submitted.ok() ? 1 : 0));
    FL_CHECK(owned.find('w') >= kPageBytes && owned.find('w', 3 * kPageBytes) == std::string::npos);
    AbortOn(cluster->oracle().violations());
  }

  const std::shared_ptr<ClusterDriver> cluster;
  std::string owned = std::string(4 * kPageBytes, 'o');
  std::string written = std::string(4 * kPageBytes, 'w');
  int answers = 0;
  Engine owner = Start("owner");
  Engine writer = Start("writer");
  std::string address = owner.Listen("owner:1").value();
  Memory owners = owner.Register(owned.data(), owned.size()).value();
  Memory writers = writer.Register(written.data(), written.size()).value();
};

void UseTicket(const transfer::Block& block, std::string_view edits) {
  Pair pair("rc");
  transfer::Agent owner = transfer::Agent::Start(pair.owner).value();
  transfer::Agent writer = transfer::Agent::Start(pair.writer).value();
  const transfer::Exposure loan =
      owner.Lend(pair.owners, kPageBytes, std::array<uint32_t, 2>{2, 1}).value();
  const std::string text = Damaged(loan.name(), edits);
  // Millions of pages are within the limit, and would make the input slow.
  const Result<Ticket> ticket = Ticket::Parse(text);
  if (ticket.ok() && ticket->pages.size() > 4096) return;
  if (ticket.ok()) FL_CHECK(Ticket::Parse(ticket->ToString())->pages == ticket->pages);
  const Result<transfer::Segment> segment = writer.Open(pair.address, text);
  if (!segment.ok()) return;
  const transfer::Batch batch{
      .memory = &pair.writers, .segment = &*segment, .blocks = {&block, 1}, .timeout = 1ms};
  pair.Check(writer.Submit(batch, [&](const auto& /*report*/) { ++pair.answers; }).status());
}

void UseToken(std::string_view profile, const transfer::Block& block, std::string_view edits) {
  Pair pair(profile);
  token::Agent owner = token::Agent::Start(pair.owner).value();
  token::Agent writer = token::Agent::Start(pair.writer).value();
  const token::Token valid =
      owner.Issue(pair.owners, token::Access::kWrite, kPageBytes, 2 * kPageBytes).value();
  const std::string text = Damaged(valid.text(), edits);
  if (const Result<token::Fields> fields = token::Parse(text); fields.ok()) {
    FL_CHECK(FormatToken(token::Parse(FormatToken(*fields)).value()) == FormatToken(*fields));
  }
  pair.Check(
      writer.Submit({token::Op::kWrite, text, &pair.writers, 0, block.remote, block.bytes, 1ms},
                    [&](const Status& /*result*/) { ++pair.answers; }));
}

bool fuzzes_tickets = false;

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* count, char*** words) {
  const std::string_view mode = ModeFlag({*words, static_cast<size_t>(*count)});
  if (mode != "tickets" && mode != "tokens") AbortOn({"the modes are tickets and tokens"});
  fuzzes_tickets = mode == "tickets";
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  std::string_view input(data, size);
  const transfer::Block block{.local = 0, .remote = NextByte(input), .bytes = NextByte(input)};
  if (fuzzes_tickets) {
    UseTicket(block, input);
  } else {
    const bool on_dc = NextByte(input) % 2 == 0;
    UseToken(on_dc ? "dc" : "rc", block, input);
  }
  return 0;
}

}  // namespace fenceline::internal
