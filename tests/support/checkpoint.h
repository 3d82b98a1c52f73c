// Running `fenceline send` and `receive`, with real files, processes and signals.
#pragma once

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <thread>

#include "tests/support/command.h"
#include "tests/support/eventually.h"
#include "transport/base/wire.h"

namespace fenceline::test {

namespace fs = std::filesystem;

inline void Put(const fs::path& path, const std::string& contents,
                fs::perms mode = fs::perms(0644)) {
  fs::create_directories(path.parent_path());
  std::ofstream(path) << contents;
  fs::permissions(path, mode);
}

// Each entry's kind, permissions and contents, by its path.
inline std::map<std::string, std::string> Tree(const fs::path& root) {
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

// A sender's standard input. A sender that waits on it has sent all the paths before `-`.
class Input {
 public:
  explicit Input(fs::path path) : path_(std::move(path)) {
    fs::remove(path_);
    EXPECT_EQ(mkfifo(path_.c_str(), 0600), 0);
    pipe_ = internal::Descriptor(open(path_.c_str(), O_RDWR | O_CLOEXEC));
  }

  std::string script() const { return R"(exec "$@" <')" + path_.string() + "'"; }

  void AwaitReader() const {
    ASSERT_EQ(write(pipe_.get(), "x", 1), 1);
    const auto end = std::chrono::steady_clock::now() + kPatience;
    for (int unread = 1; unread > 0; std::this_thread::sleep_for(1ms)) {
      ASSERT_LT(std::chrono::steady_clock::now(), end);
      ASSERT_EQ(ioctl(pipe_.get(), FIONREAD, &unread), 0);
    }
  }

  void End() { pipe_ = {}; }

 private:
  const fs::path path_;
  internal::Descriptor pipe_;
};

// Speaks to a receiver as docs/formats.md says, and asks what no release would.
class ForgedCaller {
 public:
  static constexpr uint8_t kSender = 0;
  static constexpr uint8_t kFetcher = 2;

  ForgedCaller(const std::string& device, const std::string& address, uint8_t role,
               const std::string& name = {})
      : engine_(Open(device).value()),
        client_(rpc::Client::Connect(engine_, {.shards = {address},
                                               .service = "checkpoint 1",
                                               .request_bytes = 4096,
                                               .response_bytes = (1 << 20) + 64})
                    .value()) {
    const int64_t time = kPatience.count();
    is_greeted = Ask(1, internal::Encode(uint32_t{3}, role, EngineState::Of(engine_).incarnation,
                                         int64_t{0}, UINT32_MAX, time, time, name, uint8_t{0}))
                     .has_value();
  }

  // The answer, if the receiver has done it.
  std::optional<std::string> Ask(uint32_t method, const std::string& body = {}) {
    const std::string request = internal::Encode(name_, ++serial_) + body;
    for (;;) {
      const rpc::Answer answer =
          client_.Invoke({.method = method, .request = request, .timeout = kPatience});
      EXPECT_EQ(answer.status.message(), "");
      if (answer.text().starts_with('\3')) continue;
      if (!answer.text().starts_with('\0')) return std::nullopt;
      return std::string(answer.text().substr(1));
    }
  }

  bool is_greeted = false;

 private:
  Engine engine_;
  rpc::Client client_;
  const uint64_t name_ = EngineState::Of(engine_).incarnation;
  uint64_t serial_ = 0;
};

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
  void AwaitPartial(uint64_t bytes) const { AwaitPartial(bytes, to); }
  static void AwaitPartial(uint64_t bytes, const fs::path& folder) {
    for (const auto end = std::chrono::steady_clock::now() + kPatience;;
         std::this_thread::sleep_for(1ms)) {
      ASSERT_LT(std::chrono::steady_clock::now(), end);
      uint64_t total = 0;
      for (const fs::directory_entry& entry :
           fs::directory_iterator(folder / ".fenceline-partial")) {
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

}  // namespace fenceline::test
