// Engines for tests, on any device, all driven by the test's own thread.
#pragma once

#include <fenceline/fenceline.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "simulation/driver.h"

namespace fenceline::test {

using namespace std::chrono_literals;
using ::testing::HasSubstr;

// Only a broken run waits this long, so no test depends on the machine's speed.
inline constexpr Duration kPatience = 60s;

// FENCELINE_TEST_DEVICES, separated by commas, replaces both lists.
std::vector<std::string> RealDevices();
std::vector<std::string> SimDevices();
std::vector<std::string> AllDevices();
std::vector<std::string> DevicesThatRotateKeys();
std::string ParameterName(const ::testing::TestParamInfo<std::string>& info);

// Whether this process has a virtual EFA NIC that lacks RDMA write.
bool EmulatesWrites();

// For random tests: FENCELINE_SEED, which ci/test takes from the commit, or else 1.
uint64_t Seed();

// `size` bytes that differ for every seed and position.
std::string Pattern(size_t size, uint64_t seed);

class Rig {
 public:
  // "sim:PROFILE" is a cluster in virtual time.
  explicit Rig(std::string device, uint64_t seed = 1);
  ~Rig();

  // Logging is off unless the options or FENCELINE_LOG ask for it. Events go to events(). A
  // simulated engine with `options.faults` is checked, and a violation fails the test.
  Engine& Start(const std::string& machine, EngineOptions options = {},
                const internal::SimHardware& hardware = {},
                const internal::ClusterDriver::Wrap& wrap = {});
  // The engine's loop stops, as if its process had.
  void Pause(Engine& engine) { driver_->Pause(engine); }
  // Its application does not drive it meanwhile.
  void KeepBusy(Engine& engine, Duration duration) { driver_->KeepBusy(engine, duration); }
  void Resume(Engine& engine) { driver_->Resume(engine); }

  [[nodiscard]] bool RunUntil(const std::function<bool()>& done, Duration timeout = kPatience) {
    return driver_->RunUntil(done, timeout);
  }
  void RunFor(Duration duration) { driver_->RunFor(duration); }

  const std::vector<Event>& events(const Engine& engine) const;
  size_t Count(const Engine& engine, Event::Kind kind) const;
  // Null on a real device.
  internal::ClusterDriver* cluster() const {
    return driver_->simulated() ? driver_.get() : nullptr;
  }

 private:
  struct Node {
    std::vector<Event> events;
    Engine engine;
  };

  std::string device_;
  std::shared_ptr<internal::ClusterDriver> driver_;
  std::deque<Node> nodes_;
};

// What became of one call.
struct Tracked {
  rpc::CallId id{};
  int answers = 0;
  int releases = 0;
  Status status;
  rpc::Outcome outcome = rpc::Outcome::kNotRun;
  std::string data;
};

// Starts a call, which must be accepted.
std::shared_ptr<Tracked> Track(rpc::Client& client, const rpc::Call& call);

// Runs the rig until the call is answered and released.
Tracked Finish(Rig& rig, const std::shared_ptr<Tracked>& call);

// An engine with a server. It echoes, except that it keeps requests for kHold, unanswered.
struct EchoServer {
  static constexpr uint32_t kHold = 1;

  explicit EchoServer(Engine& engine, const std::string& at = "127.0.0.1:0",
                      const rpc::ServerOptions& options = {});

  Engine& engine;
  std::string address;
  size_t served = 0;
  std::deque<rpc::Request> held;
  rpc::Server server;
};

// A client whose lanes are ready.
rpc::Client ReadyClient(Rig& rig, Engine& engine, const rpc::ClientOptions& options);

}  // namespace fenceline::test
