// `fenceline send` and `receive`: what arrives, resuming, and failures.
#include "tests/support/checkpoint.h"

#include "transport/base/random.h"
#include "transport/base/wire.h"

namespace fenceline::test {
namespace {

TEST_P(Checkpoint, EverythingArrivesAsItWasUnderFaultsAndIsNotSentTwice) {
  Put(from / "tree/empty", "");
  Put(from / "tree/a name, with é and a\nline end/-rf", "text", fs::perms(0751));
  Put(from / "tree/closed/large", Pattern((5 << 20) + 1, 1), fs::perms(0400));
  for (int i = 0; i < 1100; ++i) Put(from / "tree/many" / std::to_string(i), Pattern(i, i));
  Put(from / "single", "alone");
  fs::create_directory(from / "tree/hollow");
  fs::create_symlink("/etc/passwd", from / "tree/absolute");
  fs::create_symlink("../../nowhere", from / "tree/dangling");
  fs::permissions(from / "tree/closed", fs::perms(0500));
  const Words paths{from / "tree/", from / "single", "--keep-links"};
  const Words faults{"--faults", "completion-error every=45; corrupt every=9; link-down after=12"};
  Words faulty = paths;
  faulty.insert(faulty.end(), faults.begin(), faults.end());
  Receive(faults);
  const Json first = BothSucceed(Process(Send(faulty)));
  EXPECT_EQ(first.at("files"), 1104);
  EXPECT_EQ(first.at("bytes_sent"), first.at("bytes"));
  EXPECT_EQ(Tree(to), Tree(from));

  Put(from / "single", "other");
  Receive();
  EXPECT_EQ(BothSucceed(Process(Send(paths))).at("bytes_sent"), 5);
  EXPECT_EQ(Tree(to), Tree(from));
}

TEST_P(Checkpoint, StandardInputArrivesUnderItsName) {
  const std::string bytes = Pattern((2 << 20) + 7, 2);
  Put(from / "piped", bytes);
  Receive();
  BothSucceed(Process(InShell("cat '" + (from / "piped").string() + R"(' | "$@")",
                              Send({"-", "--name", "model"}))));
  EXPECT_TRUE(Contents(to / "model") == bytes);
}

TEST_P(Checkpoint, AfterAKillOnlyWhatIsMissingOrChangedIsSentAndTheOlderFileSurvives) {
  constexpr size_t kBytes = 48 << 20;
  // Slow enough that the kill comes long before the end.
  const Words slow{"--faults", "delay every=4 for=40ms"};
  internal::Random random(1);
  Put(to / "weights", "older");
  for (const std::string victim : {"sender", "receiver", "both"}) {
    SCOPED_TRACE(victim);
    const std::string older = Contents(to / "weights");
    std::string bytes = Pattern(kBytes, random.Next());
    Put(from / "weights", bytes);
    Receive(victim == "sender" ? Words() : slow);
    Words words{from / "weights"};
    if (victim == "sender") words.insert(words.end(), slow.begin(), slow.end());
    std::optional<Process> sender(std::in_place, Send(words));
    AwaitPartial((12 << 20) + random.Below(4 << 20));
    if (victim != "receiver") sender.reset();
    if (victim != "sender") receiver.reset();
    EXPECT_TRUE(Contents(to / "weights") == older);
    if (victim != "sender") Receive();
    if (victim == "receiver") {
      BothSucceed(std::move(*sender));
    } else {
      bytes[1000] ^= 1;
      Put(from / "weights", bytes);
      EXPECT_LT(BothSucceed(Process(Send({from / "weights"}))).at("bytes_sent"),
                kBytes - (2 << 20));
    }
    EXPECT_EQ(Tree(to), Tree(from));
  }
}

INSTANTIATE_TEST_SUITE_P(Device, Checkpoint, ::testing::ValuesIn(RealDevices()), ParameterName);

// What does not depend on the device.
class CheckpointFiles : public Checkpoint {};

TEST_P(CheckpointFiles, AReceiverThatCannotWriteTellsBothSides) {
  Put(from / "large", Pattern(4 << 20, 1));
  Put(to / "large", "older");
  if (Process({"unshare", "-rm", "true"}).Wait().status != 0)
    GTEST_SKIP() << "it needs a mount namespace, to have a small disk";
  Receive({}, "exec unshare -rm sh -c 'mount -t tmpfs -o size=1m none \"$0\" && exec \"$@\"' '" +
                  to.string() + R"(' "$@")");
  BothFail(Process(Send({from / "large"})), {"'large'", "No space left on device"});
}

TEST_P(CheckpointFiles, AFileThatIsUnreadableOrShrinksTellsBothSides) {
  Put(from / "secret", "text", fs::perms::none);
  Receive();
  const std::string as_user =
      geteuid() == 0 ? R"(exec setpriv --bounding-set=-dac_override,-dac_read_search "$@")"
                     : R"(exec "$@")";
  BothFail(Process(InShell(as_user, Send({from / "secret"}))), {"secret'", "Permission denied"});

  Put(from / "log", Pattern(48 << 20, 1));
  Receive({"--faults", "delay every=4 for=40ms"});
  Process sender(Send({from / "log"}));
  AwaitPartial(1 << 20);
  fs::resize_file(from / "log", 100);
  BothFail(std::move(sender), {"log' shrank"});
  EXPECT_FALSE(fs::exists(to / "log") || fs::exists(to / "secret"));
}

TEST_P(CheckpointFiles, NoNameOrLinkLeadsOutside) {
  using internal::Encode;
  const auto entry = [](uint8_t kind, std::string_view path, std::string_view target = {}) {
    return Encode(kind, uint8_t{0}, uint32_t{0777}, uint64_t{0}, path, target);
  };
  const std::string link = entry(1, "link", from.string());
  for (const std::string& entries :
       {entry(0, "../from/x"), entry(0, (from / "x").string()),
        entry(0, ".fenceline-partial/version"), entry(0, ".fenceline-received"),
        link + entry(0, "link/x"), link + entry(2, "link"), link + entry(3, "link"),
        link + entry(2, "link") + entry(0, "link/x") + entry(3, "link"),
        entry(2, "a") + entry(0, "a/2") + entry(0, "a/1") + entry(3, "a")}) {
    Receive();
    {
      ForgedCaller sender(GetParam(), address, ForgedCaller::kSender);
      EXPECT_FALSE(sender.Ask(2, entries) && sender.Ask(3));
    }
    EXPECT_EQ(receiver->Wait().status, 1);
    EXPECT_TRUE(fs::is_empty(from));
    EXPECT_NE(fs::status(from).permissions(), fs::perms::all);
  }
}

TEST_P(CheckpointFiles, AWaitingSenderGetsItsTurnOnlyWhenTheActiveOneIsGone) {
  Put(from / "file", "text");
  Receive();
  const Input input(top / "input");
  std::optional<Process> first(std::in_place, InShell(input.script(), Send({"-"})));
  input.AwaitReader();
  // Another peer, as a second waiting sender is.
  Engine engine = Open(GetParam()).value();
  rpc::Client idle = rpc::Client::Connect(engine, {.shards = {address},
                                                   .service = "checkpoint 1",
                                                   .request_bytes = 64,
                                                   .response_bytes = 64})
                         .value();
  const Runner runner(engine);
  ASSERT_EQ(idle.WaitUntilReady(kPatience).message(), "");
  // For longer than a sender may be silent.
  EXPECT_THAT(Process(Send({from / "file", "--deadline", "4s"})).Wait().err,
              ::testing::AnyOf(HasSubstr("another sender"), HasSubstr("no answer")));
  Process waiting(Send({from / "file"}));
  first.reset();
  BothSucceed(std::move(waiting));
  EXPECT_EQ(Contents(to / "file"), "text");
}

TEST_P(CheckpointFiles, WrongUsageAndSilenceAreExplained) {
  Put(from / "a/same", "");
  Put(from / "b/same", "");
  address = "127.0.0.1:1";
  for (const auto& [words, message] :
       std::map<Words, std::string>{{{from / "missing"}, "No such file"},
                                    {{from / "a/same", from / "b/same"}, "both arrive as 'same'"},
                                    {{"-", "--name", "../up"}, "plain name"},
                                    {{"/dev/null"}, "pipe it"},
                                    {{from, "--deadline", "5"}, "--deadline"}}) {
    const Process::Ended run = Process(Send(words)).Wait();
    EXPECT_EQ(run.status, 2);
    EXPECT_THAT(run.err, HasSubstr(message));
  }
  address = "127.0.0.1:0";
  Receive({"--deadline", "200ms"});
  EXPECT_THAT(receiver->Wait().err, HasSubstr("no sender for 200ms"));
  const Process::Ended alone = Process(Send({from, "--deadline", "200ms"})).Wait();
  EXPECT_EQ(alone.status, 1);
  EXPECT_THAT(alone.err, HasSubstr("start `fenceline receive`"));
}

TEST_P(CheckpointFiles, AFileOver4GiBAnd100000SmallOnesArriveInLittleMemory) {
  if (secure_getenv("FENCELINE_TEST_LARGE") == nullptr)
    GTEST_SKIP() << "it needs 5 GiB of disk; set FENCELINE_TEST_LARGE=1";
  for (int i = 0; i < 100'000; ++i)
    Put(from / "small" / std::to_string(i % 7) / std::to_string(i), Pattern(i % 300, i));
  std::ofstream(from / "huge").seekp((int64_t{4} << 30) + 12345) << Pattern(3 << 20, 1);
  Receive();
  Process sender(Send({from / "huge", from / "small"}));
  for (Process* side : {&sender, &*receiver}) {
    const Process::Ended ended = side->Wait();
    EXPECT_EQ(ended.status, 0) << ended.err;
    EXPECT_LT(ended.peak_resident_kib, 128U << 10);
  }
  EXPECT_EQ(Process({"diff", "-rq", from, to}).Wait().status, 0);
}

INSTANTIATE_TEST_SUITE_P(Device, CheckpointFiles, ::testing::Values("tcp"), ParameterName);

}  // namespace
}  // namespace fenceline::test
