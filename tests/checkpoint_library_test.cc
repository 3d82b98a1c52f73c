// <fenceline/checkpoint.h>, with both ends in this process.
#include <sys/wait.h>

#include <future>

#include "tests/support/checkpoint.h"

namespace fenceline::test {
namespace {

namespace checkpoint = fenceline::checkpoint;
using checkpoint::Fetcher;
using checkpoint::Sender;

class CheckpointLibrary : public Checkpoint {
 protected:
  void TearDown() override {
    store = {};
    Checkpoint::TearDown();
  }

  void Serve(checkpoint::ReceiveOptions options = {.keep_listening = true},
             const std::string& faults = {}) {
    store = {};
    far = {};
    far = Open(GetParam(), {.faults = faults, .log_level = LogLevel::kOff}).value();
    address = far.Listen(address).value();
    store = checkpoint::Receiver::Start(far, to, std::move(options)).value();
  }

  Sender Start(checkpoint::SendOptions options = {.name = "step"}) {
    return Sender::Start(near, address, std::move(options)).value();
  }

  static std::string Finish(Sender& sender) {
    const Status committed = sender.Commit();
    return committed.ok() ? sender.Wait().message() : committed.message();
  }

  std::map<std::string, std::string> Load(checkpoint::FetchOptions options = {}) {
    std::map<std::string, std::string> files;
    const auto place = [&](const std::string& path, uint64_t size) {
      return std::as_writable_bytes(std::span(files[path] = std::string(size, '?')));
    };
    const Fetcher::Memory memory{place, [&] { files.clear(); }};
    EXPECT_EQ(Fetcher::Start(near, address, memory, std::move(options))->Wait().message(), "");
    return files;
  }

  Engine far;
  Engine near = Open(GetParam(), {.log_level = LogLevel::kOff}).value();
  checkpoint::Receiver store;
};

TEST_P(CheckpointLibrary, FilesMemoryAndWritersOfTwoRanksArriveAndComeBackUnderFaults) {
  Serve({.senders = 2, .keep_listening = true}, "completion-error every=45; corrupt every=5");
  const std::map<std::string, std::string> first{
      {"a/lent", Pattern((3 << 20) + 1, 1)}, {"a/empty", ""}, {"disk/tree/file", "text"}};
  const std::map<std::string, std::string> second{
      {"a/whole-blocks", Pattern(2 << 20, 2)}, {"b", Pattern((5 << 20) - 1, 3)}, {"none", ""}};
  Put(from / "tree/file", "text");
  Sender zero = Start({.name = "step", .rank = 0});
  for (const char* path : {"a/lent", "a/empty"})
    ASSERT_TRUE(zero.AddMemory(path, first.at(path)).ok());
  ASSERT_TRUE(zero.AddPath(from / "tree", "disk/tree").ok() && zero.Commit().ok());
  Sender one = Start({.name = "step", .rank = 1, .buffer_bytes = 1});
  for (const auto& [path, bytes] : second) {
    checkpoint::Writer writer = one.Open(path).value();
    for (size_t at = 0; at < bytes.size(); at += 700'001)
      ASSERT_EQ(writer.Write(std::string_view(bytes).substr(at, 700'001)).message(), "");
    ASSERT_TRUE(writer.Close().ok());
  }
  EXPECT_FALSE(zero.WaitFor(0s) || fs::exists(to / "step"));
  EXPECT_EQ(Finish(one), "");
  EXPECT_EQ(zero.Wait().message(), "");
  EXPECT_EQ(one.progress().files, 3U);

  EXPECT_TRUE(Load({.rank = 0}) == first);
  EXPECT_TRUE(Load({.rank = 1}) == second);
  ASSERT_EQ(Fetcher::Start(near, address, top / "back")->Wait().message(), "");
  EXPECT_EQ(Tree(top / "back/step"), Tree(to / "step"));
  const checkpoint::Stored stored = checkpoint::List(near, address)->at(0);
  EXPECT_EQ(std::tuple(stored.name, stored.senders, stored.files), std::tuple("step", 2U, 6U));
}

INSTANTIATE_TEST_SUITE_P(Device, CheckpointLibrary, ::testing::ValuesIn(RealDevices()),
                         ParameterName);

// What does not depend on the device.
class CheckpointCalls : public CheckpointLibrary {};

TEST_P(CheckpointCalls, AWriterIsHeldToItsBufferAndOneThreadMayWriteToTwo) {
  address = "127.0.0.1:" + FreePort();
  const std::string bytes = Pattern(12 << 20, 1);
  Sender sender = Start({.name = "step", .buffer_bytes = 2 << 20});
  checkpoint::Writer first = sender.Open("first").value();
  checkpoint::Writer second = sender.Open("second").value();
  const size_t taken = second.WriteFor(bytes, 50ms).value();
  EXPECT_EQ(taken, 4U << 20);
  EXPECT_THAT(sender.Commit().message(), HasSubstr("still open"));
  EXPECT_THAT(sender.Wait().message(), HasSubstr("Commit()"));
  Serve();
  ASSERT_TRUE(second.Write(std::string_view(bytes).substr(taken)).ok() && second.Close().ok());
  ASSERT_TRUE(first.Write(bytes).ok() && first.Close().ok());
  EXPECT_EQ(first.Write("late").code(), Code::kClosed);
  EXPECT_EQ(Finish(sender), "");
  EXPECT_TRUE(Contents(to / "step/first") == bytes && Contents(to / "step/second") == bytes);
}

TEST_P(CheckpointCalls, SoAreManySmallFiles) {
  address = "127.0.0.1:" + FreePort();
  const std::string bytes = Pattern(100'000, 1);
  Sender sender = Start({.name = "step", .buffer_bytes = 1'000'000});
  size_t files = 0;
  for (size_t taken = bytes.size(); taken > 0 && files < 100; ++files) {
    checkpoint::Writer writer = sender.Open(std::to_string(files)).value();
    taken = writer.WriteFor(bytes, 0s).value();
    ASSERT_TRUE(writer.Close().ok());
  }
  EXPECT_EQ(files, 12U);
  Serve();
  EXPECT_EQ(Finish(sender), "");
  EXPECT_TRUE(Contents(to / "step/10") == bytes);
}

TEST_P(CheckpointCalls, ARankThatComesAfterAnAbortHearsOfItAndJoinsNoLaterVersion) {
  std::atomic<int> ended = 0;
  Serve({.senders = 2,
         .keep_listening = true,
         .timeout = kForever,
         .on_checkpoint = [&](const Status&, const checkpoint::Progress&) { ++ended; }});
  const auto send = [&](uint32_t rank, const char* version) {
    Sender sender = Start({.name = "latest", .rank = rank});
    // It may have failed by now.
    static_cast<void>(sender.AddMemory(std::to_string(rank), version).ok() && sender.Commit().ok());
    return sender;
  };
  // Before it has met the receiver.
  Start({.name = "latest", .rank = 0}).Abort("out of memory");
  ASSERT_TRUE(Eventually([&] { return ended == 1; }));
  Sender ahead = send(0, "200");
  EXPECT_THAT(send(1, "100").Wait().message(), HasSubstr("rank 0: out of memory"));
  EXPECT_EQ(send(1, "200").Wait().message(), "");
  EXPECT_EQ(ahead.Wait().message(), "");
  EXPECT_EQ(Contents(to / "latest/0") + Contents(to / "latest/1"), "200200");
}

TEST_P(CheckpointCalls, AFileThatMayBeTornFailsTheCheckpoint) {
  Serve();
  std::string lent = Pattern(2 << 20, 1);
  Sender sender = Start();
  ASSERT_TRUE(sender.AddMemory("lent", lent).ok());
  ASSERT_TRUE(Eventually([&] { return sender.progress().files == 1; }));
  lent[5] ^= 1;
  EXPECT_THAT(Finish(sender), HasSubstr("the memory of 'step/lent' changed"));
  EXPECT_EQ(sender.Wait().outcome(), Status::Outcome::kNotStarted);

  sender = Start();
  ASSERT_TRUE(sender.Open("dropped")->Write("half").ok());
  EXPECT_THAT(Finish(sender), HasSubstr("'dropped' was dropped before it was closed"));
  EXPECT_FALSE(fs::exists(to / "step"));
}

TEST_P(CheckpointCalls, AnAbortFailsAllRanksAndACancelledRankMayComeAgain) {
  Serve({.senders = 2, .keep_listening = true});
  for (const bool aborts : {true, false}) {
    Sender waiting = Start({.name = "step", .rank = 0});
    ASSERT_TRUE(waiting.Commit().ok());
    Sender leaving = Start({.name = "step", .rank = 1});
    ASSERT_TRUE(leaving.AddMemory("file", "text").ok());
    ASSERT_TRUE(Eventually([&] {
      return leaving.progress().files == 1 && waiting.progress().waiting_for == "rank 1";
    }));
    aborts ? leaving.Abort("out of memory") : leaving.Cancel();
    EXPECT_EQ(leaving.Wait().code(), Code::kCancelled);
    if (!aborts) {
      leaving = Start({.name = "step", .rank = 1});
      EXPECT_EQ(Finish(leaving), "");
    }
    EXPECT_EQ(waiting.Wait().message(), aborts ? "the receiver: rank 1: out of memory" : "");
  }
}

TEST_P(CheckpointCalls, ASenderOutlastsItsReceiverUnlessAWritersBytesAreGone) {
  Serve();
  Sender lends = Start({.name = "lent"});
  Sender writes = Start({.name = "written"});
  ASSERT_TRUE(lends.AddMemory("file", "text").ok() && writes.Open("file")->Close().ok());
  ASSERT_TRUE(Eventually([&] { return lends.progress().files + writes.progress().files == 2; }));
  Serve();
  EXPECT_EQ(Finish(lends), "");
  EXPECT_EQ(Contents(to / "lent/file"), "text");
  EXPECT_THAT(Finish(writes), HasSubstr("the receiver has restarted"));
}

TEST_P(CheckpointCalls, ObjectsEndInAnyOrderAlsoInACallbackOrAChild) {
  address = "127.0.0.1:1";
  std::atomic<int> ended = 0;
  const checkpoint::SendOptions options{.on_done = [&](const Status&) { ++ended; }};
  Sender outlives = Start(options);
  checkpoint::Writer writer = outlives.Open("file").value();
  Fetcher fetcher = Fetcher::Start(near, address, top / "back").value();
  if (const pid_t child = fork(); child == 0) {
    const bool refused = outlives.Wait().code() == Code::kClosed && !writer.Write("x").ok();
    writer = {};
    outlives = {};
    _exit(refused ? 0 : 1);
  } else {
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }
  Sender in_callback = Start(options);
  std::promise<void> destroyed;
  near.After(0s, [&] {
    in_callback = {};
    destroyed.set_value();
  });
  ASSERT_EQ(destroyed.get_future().wait_for(kPatience), std::future_status::ready);
  Serve();
  near = {};
  far = {};
  for (checkpoint::Background* each :
       std::initializer_list<checkpoint::Background*>{&outlives, &fetcher, &store}) {
    ASSERT_TRUE(each->WaitFor(kPatience));
    EXPECT_FALSE(each->Wait().ok());
  }
  outlives = {};
  EXPECT_FALSE(writer.Write("x").ok());
  EXPECT_EQ(ended, 2);
}

TEST_P(CheckpointCalls, BadArgumentsAreRefusedAndSpareTheCheckpoint) {
  Serve();
  Sender sender = Start();
  for (const std::string& path : Words{"", "/a", "a//b", "../a", "a/", "a.fenceline-incomplete",
                                       std::string(256, 'a'), std::string("a\0b", 3)}) {
    EXPECT_THAT(sender.AddMemory(path, "").message(), HasSubstr("is not plain")) << path;
  }
  EXPECT_THAT(sender.AddPath(from / "missing").message(), HasSubstr("No such file"));
  ASSERT_TRUE(sender.AddMemory("a", "").ok());
  EXPECT_THAT(sender.Open("a").status().message(), HasSubstr("both arrive as 'a'"));
  EXPECT_EQ(Finish(sender), "");
  EXPECT_EQ(sender.AddMemory("b", "").code(), Code::kClosed);

  for (const checkpoint::SendOptions& options : std::vector<checkpoint::SendOptions>{
           {.name = "a/b"}, {.rank = 4096}, {.exclude = {"/"}}, {.timeout = 0s}}) {
    EXPECT_EQ(Sender::Start(near, address, options).status().code(), Code::kInvalidArgument);
  }
  for (const checkpoint::ReceiveOptions& options : std::vector<checkpoint::ReceiveOptions>{
           {.senders = 0},
           {.keep = 1},
           {.extras = checkpoint::Extras::kKeep, .keep_listening = true, .keep = 1}}) {
    EXPECT_EQ(checkpoint::Receiver::Start(near, to, options).status().code(),
              Code::kInvalidArgument);
  }
  sim::Cluster cluster = sim::Cluster::Create().value();
  Engine simulated = cluster.Start("node").value();
  EXPECT_EQ(Sender::Start(simulated, address).status().code(), Code::kUnsupported);
}

TEST_P(CheckpointCalls, ADamagedOrNewerRecordDeletesNothing) {
  const checkpoint::ReceiveOptions options{.keep_listening = true, .keep = 1};
  const auto send = [&](const std::string& name) {
    Sender sender = Start({.name = name});
    ASSERT_TRUE(sender.AddMemory("file", "text").ok());
    EXPECT_EQ(Finish(sender), "");
  };
  Serve(options);
  send("first");
  const fs::path record = fs::directory_iterator(to / ".fenceline-received")->path();
  fs::resize_file(record, fs::file_size(record) - 3);
  send("second");
  fs::resize_file(record, 10);
  send("third");
  EXPECT_TRUE(fs::exists(to / "first/file") && !fs::exists(to / "second"));
  Put(record, "fenceline received 2\n");
  EXPECT_THAT(checkpoint::Receiver::Start(near, to, options).status().message(),
              HasSubstr("newer release"));
}

INSTANTIATE_TEST_SUITE_P(Device, CheckpointCalls, ::testing::Values("tcp"), ParameterName);

}  // namespace
}  // namespace fenceline::test
