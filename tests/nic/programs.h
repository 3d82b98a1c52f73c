// Running other people's servers and clients on the virtual NIC.
#pragma once

#include <csignal>
#include <filesystem>
#include <sstream>
#include <thread>

#include "tests/nic/on_nic.h"

namespace fenceline::test {

namespace fs = std::filesystem;

// A port of TCP, of UDP or of the connection manager.
inline bool Listens(const std::string& port) {
  const auto has = [&](const char* table, size_t digits, const char* state) {
    return Contents(table).find(fmt::format(":{:04X} {}:0000 {}", std::stoi(port),
                                            std::string(digits, '0'), state)) != std::string::npos;
  };
  std::istringstream sockets(Contents("/proc/net/unix"));
  for (std::string line; std::getline(sockets, line);) {
    if (line.find(" 00010000 ") != std::string::npos && line.find("/cm") != std::string::npos &&
        line.find("/" + port + "/") != std::string::npos)
      return true;
  }
  return has("/proc/net/tcp", 8, "0A") || has("/proc/net/tcp6", 32, "0A") ||
         has("/proc/net/udp", 8, "07");
}

inline void AwaitListener(const std::string& port) {
  const auto limit = std::chrono::steady_clock::now() + kPatience;
  while (!Listens(port)) {
    ASSERT_LT(std::chrono::steady_clock::now(), limit) << "the server does not listen";
    std::this_thread::sleep_for(5ms);
  }
}

// The client's end.
inline Process::Ended RunPair(const Words& server, const Words& client) {
  const std::string port = FreePort();
  Process serving(server + Words{"-p", port});
  AwaitListener(port);
  Process::Ended ended = Process(client + Words{"-p", port, "127.0.0.1"}).Wait();
  if (ended.status != 0) serving.Signal(SIGKILL);
  const Process::Ended served = serving.Wait();
  if (ended.status == 0) Succeeded(served);
  return ended;
}

// Either as this user, or as one with no privileges and from a copy at an awkward path.
class Programs : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    GTEST_SKIP() << "a NIC with a sanitizer cannot serve a program without";
#endif
    std::string name = "/tmp/fenceline test: $XXXXXX";
    folder = mkdtemp(name.data());
    fs::permissions(folder, fs::perms(0777));
    if (GetParam() == "self") return;
    if (geteuid() != 0)
      GTEST_SKIP() << "only root can change user, and this user has no privileges already";
    for (const char* file : {"tools/fenceline", "soft/nic/libibverbs.so.1", "soft/nic/libmlx5.so.1",
                             "soft/nic/libefa.so.1"}) {
      fs::create_directories((folder / file).parent_path());
      fs::copy_file(file, folder / file);
    }
  }

  void TearDown() override {
    std::error_code error;
    for (const auto& link : fs::directory_iterator("/tmp/fenceline-nic-65534", error)) {
      if (link.is_symlink() && fs::read_symlink(link) == folder / "soft/nic") fs::remove(link);
    }
    if (!folder.empty()) fs::remove_all(folder);
  }

  Words On(const Words& flags, const Words& program) const {
    if (GetParam() == "self") return Exec(flags, program);
    return Words{"/usr/bin/setpriv", "--reuid=65534", "--regid=65534", "--clear-groups",
                 "--pdeathsig=keep", "env",           "TMPDIR=/tmp"} +
           Exec(flags, program, folder / "tools/fenceline");
  }

  std::string Pair(const Words& flags, const Words& program) const {
    SCOPED_TRACE(::testing::PrintToString(flags + program));
    return Succeeded(
        RunPair(On(flags + Words{"--strict"}, program), On(flags + Words{"--strict"}, program)));
  }

  // A shell command, in which $PORT is free. The NIC must find no bug in it.
  Words Script(const Words& flags, const std::string& script, const std::string& port = "") const {
    return On(flags + Words{"--strict"},
              {"env", "-C", folder, "PORT=" + port, "HOME=" + folder.string(),
               "PATH=/usr/bin:/bin:/usr/sbin:/sbin", "sh", "-ec", script});
  }

  std::string Run(const Words& flags, const std::string& script) const {
    SCOPED_TRACE(::testing::PrintToString(flags) + script);
    return Succeeded(Process(Script(flags, script)).Wait());
  }

  // Returns what both printed. A server that is `endless` is stopped after the client.
  std::string Serve(const Words& flags, const std::string& server, const std::string& client,
                    bool endless = false, const std::string& port = FreePort()) const {
    SCOPED_TRACE(::testing::PrintToString(flags) + client);
    Process serving(Script(flags, "exec " + server, port));
    AwaitListener(port);
    const Process::Ended ended = Process(Script(flags, "exec " + client, port)).Wait();
    if (endless || ended.status != 0) serving.Signal(SIGKILL);
    const Process::Ended served = serving.Wait();
    EXPECT_THAT(served.err, ::testing::Not(HasSubstr("fenceline nic")));
    return Succeeded(ended) + (endless ? served.out : Succeeded(served));
  }

  // rdma-core's own. Debian ships them compressed, among its documents.
  std::string PythonTests(const std::string& nic, const Words& names) const {
    Succeeded(Process({"/bin/sh", "-c", R"(cp -rT "$0" "$1/tests" && gunzip -f "$1"/tests/*.gz)",
                       kPythonTests, folder})
                  .Wait());
    return Succeeded(
        Process(On({"--nic", nic},
                   Words{"/usr/bin/python3", "-B", folder / "tests/run_tests.py"} + names))
            .Wait());
  }

  static constexpr const char* kPythonTests = "/usr/share/doc/rdma-core/tests";
  fs::path folder;
};

}  // namespace fenceline::test
