// `fenceline send` and `receive`, with real files, processes and signals.
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <thread>

#include "tests/support/command.h"
#include "transport/base/random.h"
#include "transport/base/wire.h"

namespace fenceline::test {
namespace {

namespace fs = std::filesystem;

void Put(const fs::path& path, const std::string& contents, fs::perms mode = fs::perms(0644)) {
  fs::create_directories(path.parent_path());
  std::ofstream(path) << contents;
  fs::permissions(path, mode);
}

// Each entry's kind, permissions and contents, by its path.
std::map<std::string, std::string> Tree(const fs::path& root) {
  std::map<std::string, std::string> tree;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(root)) {
    const fs::file_status status = entry.symlink_status();
    const std::string contents = entry.is_symlink()        ? fs::read_symlink(entry).string()
                                 : entry.is_regular_file() ? Contents(entry.path())
                                                           : "";
    tree[entry.path().lexically_relative(root)] = ::testing::PrintToString(
        std::tuple(static_cast<int>(status.type()), static_cast<int>(status.permissions()),
                   contents.size(), std::hash<std::string>()(contents)));
  }
  return tree;
}

class Checkpoint : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override { fs::create_directories(from); }

  void TearDown() override {
    receiver.reset();
    Process({"chmod", "-R", "u+rwx", top}).Wait();
    fs::remove_all(top);
  }

  static Words OnDevice(Words words, const Words& more) {
    words.insert(words.end(), {"--device", GetParam(), "--json"});
    words.insert(words.end(), more.begin(), more.end());
    return Command(words);
  }

  static Words InShell(const std::string& script, Words command) {
    command.insert(command.begin(), {"sh", "-c", script, "sh"});
    return command;
  }

  void Receive(const Words& flags = {}, const std::string& script = R"(exec "$@")") {
    receiver.reset();
    receiver.emplace(InShell(script, OnDevice({"receive", to, "--listen", address}, flags)));
    address = ListeningAddress(*receiver);
  }

  Words Send(const Words& words) const { return OnDevice({"send", "--to", address}, words); }

  // Returns the sender's figures.
  Json BothSucceed(Process&& sender) {
    const Process::Ended sent = sender.Wait();
    EXPECT_EQ(sent.status, 0) << sent.err;
    if (sent.status != 0) receiver->Signal(SIGINT);
    const Process::Ended received = receiver->Wait();
    EXPECT_EQ(received.status, 0) << received.err;
    Json figures = Json::parse(sent.out);
    for (const char* key : {"files", "bytes"})
      EXPECT_EQ(figures.at(key), Json::parse(received.out).at(key));
    return figures;
  }

  void BothFail(Process&& sender, const Words& words) {
    for (const Process::Ended& side : {sender.Wait(), receiver->Wait()}) {
      EXPECT_EQ(side.status, 1);
      for (const std::string& word : words) EXPECT_THAT(side.err, HasSubstr(word));
    }
  }

  // Until the partial files take that much of the disk.
  void AwaitPartial(uint64_t bytes) const {
    for (const auto end = std::chrono::steady_clock::now() + kPatience;;
         std::this_thread::sleep_for(1ms)) {
      ASSERT_LT(std::chrono::steady_clock::now(), end);
      uint64_t total = 0;
      for (const fs::directory_entry& entry : fs::directory_iterator(to / ".fenceline-partial")) {
        struct stat status{};
        if (stat(entry.path().c_str(), &status) == 0) total += status.st_blocks * 512;
      }
      if (total >= bytes) return;
    }
  }

  const fs::path top = ::testing::TempDir() + "checkpoint";
  const fs::path from = top / "from";
  const fs::path to = top / "to";
  std::string address = "127.0.0.1:0";
  std::optional<Process> receiver;
};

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
  const Words paths{from / "tree/", from / "single"};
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
    return Encode(kind, uint32_t{0777}, uint64_t{0}, path, target);
  };
  const std::string link = entry(1, "link", from.string());
  for (const Words& batches : std::vector<Words>{{entry(0, "../from/x")},
                                                 {entry(0, (from / "x").string())},
                                                 {entry(0, ".fenceline-partial/version")},
                                                 {link, entry(0, "link/x")},
                                                 {link, entry(2, "link")},
                                                 {link, entry(3, "link")}}) {
    Receive();
    Engine engine = Open(GetParam()).value();
    rpc::Client client = rpc::Client::Connect(engine, {.shards = {address},
                                                       .service = "checkpoint 1",
                                                       .request_bytes = 4096,
                                                       .response_bytes = 4096})
                             .value();
    stream::Source source =
        stream::Source::Connect(engine, address, {.service = "checkpoint 1 data"}).value();
    uint64_t serial = 0;
    const auto call = [&](uint32_t method, const std::string& body) {
      return client
          .Invoke({.method = method,
                   .request = Encode(uint64_t{7}, ++serial) + body,
                   .timeout = kPatience})
          .status;
    };
    Status status = call(1, "");
    for (const std::string& batch : batches) {
      if (status.ok()) status = call(2, batch);
      if (status.ok()) status = source.Open(Encode(uint64_t{7}, serial))->Close();
      if (status.ok()) status = call(4, "");
    }
    EXPECT_EQ(status.code(), Code::kHandlerFailed);
    engine.Close();
    EXPECT_EQ(receiver->Wait().status, 1);
    EXPECT_TRUE(fs::is_empty(from));
    EXPECT_NE(fs::status(from).permissions(), fs::perms::all);
  }
}

// What version 1 left must open in every later release.
TEST_P(CheckpointFiles, APartialFolderOfVersion1IsResumedAndANewerOneIsRefused) {
  Put(from / "weights", Pattern(3 << 20, 1));
  Put(to / ".fenceline-partial/version", "fenceline partial 2\n");
  EXPECT_THAT(Process(OnDevice({"receive", to, "--listen", address}, {})).Wait().err,
              HasSubstr("newer release"));
  Put(to / ".fenceline-partial/version", "fenceline partial 1\n");
  Put(to / ".fenceline-partial/bdbda1eb6e05adc4800d98e5524fefbc", Pattern(2 << 20, 1));
  Receive();
  EXPECT_EQ(BothSucceed(Process(Send({from / "weights"}))).at("bytes_sent"), 1 << 20);
  EXPECT_EQ(Tree(to), Tree(from));
}

TEST_P(CheckpointFiles, WrongUsageAndSilenceAreExplained) {
  Put(from / "a/same", "");
  Put(from / "b/same", "");
  address = "127.0.0.1:1";
  for (const auto& [words, message] :
       std::map<Words, std::string>{{{from / "missing"}, "No such file"},
                                    {{from / "a/same", from / "b/same"}, "both arrive as 'same'"},
                                    {{"-", "--name", "../up"}, "plain --name"},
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
