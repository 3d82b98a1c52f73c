// `fenceline send` and `receive` meet the first release: what it stored, and its protocol.
#include "tests/support/checkpoint.h"
#include "transport/base/wire.h"

namespace fenceline::test {
namespace {

class CheckpointV1 : public Checkpoint {};

// The archive is a target folder as commit d05b8a9 left it. `notes` and `input` had their names,
// all of `model/config` had arrived, and the disk was full in the third block of `model/weights`.
TEST_P(CheckpointV1, ItsPartialCheckpointIsResumed) {
  Put(from / "notes", "finished\n");
  Put(from / "input", "piped\n");
  Put(from / "model/config", "{}\n");
  Put(from / "model/weights",
      std::string(1 << 20, 'a') + std::string(1 << 20, 'b') + std::string(1 << 20, 'c'));
  fs::create_symlink("weights", from / "model/latest");
  fs::create_directories(to);
  Succeeded(
      Process({"tar", "--no-same-owner", "-xzf", "tests/v1/partial-checkpoint.tar.gz", "-C", to})
          .Wait());
  Receive();
  const Json sent = BothSucceed(Process(Send({from / "notes", from / "input", from / "model"})));
  EXPECT_EQ(sent.at("bytes_sent"), 1 << 20);
  EXPECT_EQ(Tree(to), Tree(from));
}

TEST_P(CheckpointV1, APartialCheckpointOfALaterVersionIsRefused) {
  Put(to / ".fenceline-partial/version", "fenceline partial 2\n");
  EXPECT_THAT(Process(OnDevice({"receive", to, "--listen", address}, {})).Wait().err,
              HasSubstr("newer release"));
}

// On both sides, its Hello has nothing after the header.
TEST_P(CheckpointV1, ItsSenderAndItsReceiverAreRefusedByName) {
  Put(from / "file", "text");
  Engine engine = Open(GetParam()).value();
  const Runner runner(engine);
  Receive();
  rpc::Client sender = rpc::Client::Connect(engine, {.shards = {address},
                                                     .service = "checkpoint 1",
                                                     .request_bytes = 4096,
                                                     .response_bytes = 4096})
                           .value();
  const std::string hello = internal::Encode(uint64_t{7}, uint64_t{1});
  EXPECT_THAT(sender.Invoke({.method = 1, .request = hello, .timeout = kPatience}).status.message(),
              HasSubstr("the sender speaks version 1"));

  const rpc::Server older =
      rpc::Server::Start(engine, {.service = "checkpoint 1"}, [](rpc::Request request) {
        static_cast<void>(request.Reply(internal::Encode(uint8_t{0})));
      }).value();
  address = engine.Listen("127.0.0.1:0").value();
  const Process::Ended sent = Process(Send({from / "file"})).Wait();
  EXPECT_EQ(sent.status, 1);
  EXPECT_THAT(sent.err, HasSubstr("the receiver speaks version 1"));
}

INSTANTIATE_TEST_SUITE_P(Device, CheckpointV1, ::testing::Values("tcp"), ParameterName);

}  // namespace
}  // namespace fenceline::test
