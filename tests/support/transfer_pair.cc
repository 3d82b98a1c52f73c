#include "tests/support/transfer_pair.h"

namespace fenceline::test {

PoolAgent::PoolAgent(Engine& engine, std::string contents, transfer::AgentOptions options,
                     const std::string& at)
    : engine(engine),
      address(engine.Listen(at).value()),
      bytes(std::move(contents)),
      memory(engine.Register(bytes.data(), bytes.size()).value()) {
  options.on_notification = [this](const transfer::Notification& news) {
    notifications.emplace_back(news.payload.text());
    if (on_notification) on_notification();
  };
  agent = transfer::Agent::Start(engine, options).value();
  exposure = agent.Expose("pool", memory).value();
}

std::shared_ptr<Moved> Move(PoolAgent& from, const transfer::Segment& to,
                            const std::vector<transfer::Block>& blocks, transfer::Batch batch) {
  if (batch.memory == nullptr) batch.memory = &from.memory;
  if (batch.timeout == transfer::Batch().timeout) batch.timeout = kPatience;
  batch.segment = &to;
  batch.blocks = blocks;
  auto moved = std::make_shared<Moved>();
  const auto on_done = [moved](const transfer::Report& report) {
    EXPECT_EQ(++moved->answers, 1);
    EXPECT_EQ(moved->failures, report.status.ok() ? 0 : 1);
    moved->report = report;
  };
  moved->id =
      from.agent.Submit(batch, on_done, [moved](const Status&) { ++moved->failures; }).value();
  return moved;
}

transfer::Report Finish(Rig& rig, const std::shared_ptr<Moved>& batch) {
  EXPECT_TRUE(rig.RunUntil([&] { return batch->answers > 0; }, 2 * kPatience));
  return batch->report;
}

}  // namespace fenceline::test
