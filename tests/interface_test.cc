// The small public types, and what every call does with an empty callback.
#include <fenceline/sim.h>

#include "tests/support/transfer_pair.h"

namespace fenceline::test {
namespace {

static_assert(!std::is_convertible_v<char (&)[8], Bytes>, "it may be text or data");

TEST(Bytes, NeverEndAtAZeroInsideAnArray) {
  const auto size_of = [](Bytes bytes) { return bytes.size(); };
  const char record[8] = {1, 2, 0, 4, 5, 6, 7, 8};
  const unsigned char zeros[8] = {};
  char text[8] = "abc";
  EXPECT_EQ(size_of(record), 8U);
  EXPECT_EQ(size_of(zeros), 8U);
  EXPECT_EQ(Bytes("a\0b").text(), std::string_view("a\0b", 3));
  EXPECT_EQ(size_of(""), 0U);
  EXPECT_EQ(size_of(std::span(text)), 8U);
  EXPECT_EQ(size_of(std::string_view(text)), 3U);
  EXPECT_EQ(size_of(&text[0]), 3U);
  EXPECT_EQ(size_of(std::string("abcd").c_str()), 4U);
}

TEST(EmptyHandles, SayThatTheyAreClosed) {
  Engine none;
  const auto ignore = [](auto /*argument*/) {};
  for (const Status& status : {
           rpc::Server().Drain(0s),
           rpc::Server::Start(none, {}, ignore).status(),
           rpc::Client::Connect(none, {}).status(),
           rpc::Client().Invoke({}).status,
           transfer::Agent::Start(none).status(),
           transfer::Agent().Open("a:1", "name").status(),
           transfer::Agent().Expose("name", {}).status(),
           transfer::Exposure().TakeBack([] {}),
           messaging::Listener::Start(none, {}, ignore).status(),
           messaging::Connection::Connect(none, "a:1", {}).status(),
           messaging::Connection().Send({}),
           messaging::Publisher::Start(none).status(),
           messaging::Publisher().Publish({}).status(),
           messaging::Subscriber().Subscribe(0),
           stream::Source::Connect(none, "a:1").status(),
           stream::Source().Open("name").status(),
           stream::Writer().Close(),
           token::Agent::Start(none).status(),
           token::Agent().Allocate(1).status(),
       }) {
    EXPECT_EQ(status.code(), Code::kClosed) << status.message();
  }
}

TEST(TokenBuffers, TakeTheirBytesAlongWhenTheyAreAssigned) {
  Rig rig("sim:rc");
  token::Agent agent = token::Agent::Start(rig.Start("node")).value();
  token::Buffer buffer = agent.Allocate(1).value();
  buffer = agent.Allocate(5000).value();
  EXPECT_EQ(buffer.bytes().size(), 5000U);
}

TEST(EmptyCallbacks, ComeFromEmptyFunctionsAndNullPointers) {
  EXPECT_FALSE(Callback<void()>(std::function<void()>()));
  EXPECT_FALSE(Callback<void()>(static_cast<void (*)()>(nullptr)));
  EXPECT_TRUE(Callback<void()>(std::function<void()>([] {})));
  EXPECT_TRUE(Callback<void()>(+[] {}));
}

TEST(EmptyCallbacks, AreRefusedByEveryCallThatNeedsOne) {
  Rig rig("sim:rc");
  std::vector<std::string> errors;
  Engine& engine = rig.Start("node", {.log_level = LogLevel::kError,
                                      .on_log = [&](LogLevel /*level*/, std::string_view text) {
                                        errors.emplace_back(text);
                                      }});
  PoolAgent pool(engine, "bytes");
  const transfer::Segment segment = pool.agent.Open(pool.address, "pool").value();
  const transfer::Batch batch{.memory = &pool.memory, .segment = &segment};
  rpc::Client client = rpc::Client::Connect(engine, {.shards = {pool.address}}).value();
  token::Agent tokens = token::Agent::Start(engine).value();
  token::Token token = tokens.Issue(pool.memory, token::Access::kRead).value();
  stream::Source source = stream::Source::Connect(engine, pool.address).value();
  stream::Writer writer = source.Open("name").value();
  messaging::Publisher publisher = messaging::Publisher::Start(engine).value();

  const std::function<void()> none;
  for (const Status& status : {
           client.Start({}, std::function<void(const rpc::Response&)>()).status(),
           rpc::Server::Start(engine, {}, {}).status(),
           pool.agent.Submit(batch, {}).status(),
           pool.agent.Submit(pool.agent.Prepare(batch).value(), {}).status(),
           pool.exposure.TakeBack(none),
           messaging::Listener::Start(engine, {.service = "other"}, {}).status(),
           publisher.PublishZeroCopy({.memory = &pool.memory}, none).status(),
           stream::Receiver::Start(engine, {}, {}).status(),
           writer.Close(Callback<void(const Status&)>()),
           tokens.Submit({.token = token.text()}, {}),
           token.Revoke(none),
           sim::Search({}, {}).status(),
       }) {
    EXPECT_EQ(status.code(), Code::kInvalidArgument) << status.message();
    EXPECT_THAT(status.message(), HasSubstr("is empty; give a callback"));
  }
  EXPECT_FALSE(engine.After(0s, none));
  EXPECT_FALSE(engine.RunUntil({}));
  rig.RunFor(1ms);
  EXPECT_THAT(errors, ::testing::ElementsAre(HasSubstr("After()"), HasSubstr("RunUntil()")));

  sim::Cluster cluster = sim::Cluster::Create().value();
  EXPECT_FALSE(cluster.RunUntil({}, 1s));
  EXPECT_THAT(cluster.violations(), ::testing::ElementsAre(HasSubstr("is empty")));
}

}  // namespace
}  // namespace fenceline::test
