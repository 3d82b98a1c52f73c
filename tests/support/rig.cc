#include "tests/support/rig.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <sstream>
#include <thread>

#include "transport/base/random.h"

namespace fenceline::test {
namespace {

std::vector<std::string> Devices(bool simulated, const char* defaults) {
  const char* chosen = secure_getenv("FENCELINE_TEST_DEVICES");
  std::istringstream words(chosen != nullptr ? chosen : defaults);
  std::vector<std::string> devices;
  for (std::string word; std::getline(words, word, ',');) {
    if (word.starts_with("sim") == simulated) devices.push_back(word);
  }
  return devices;
}

}  // namespace

std::vector<std::string> RealDevices() {
  return Devices(false, "tcp,shm,fabric:tcp,tcp-rdm,fabric:shm");
}
std::vector<std::string> SimDevices() {
  return Devices(true, "sim:rc,sim:srd,sim:dc,sim:tcp,sim:shm,sim:fabric-shm");
}

std::vector<std::string> AllDevices() {
  std::vector<std::string> devices = SimDevices();
  std::ranges::copy(RealDevices(), std::back_inserter(devices));
  return devices;
}

std::string ParameterName(const ::testing::TestParamInfo<std::string>& info) {
  std::string name = info.param;
  std::ranges::replace_if(
      name, [](unsigned char letter) { return std::isalnum(letter) == 0; }, '_');
  return name;
}

std::vector<std::string> DevicesThatRotateKeys() {
  std::vector<std::string> devices = AllDevices();
  std::erase_if(devices, [](const std::string& device) {
    return device != "sim:srd" && device != "sim:dc" && !device.starts_with("efa") &&
           !device.starts_with("dc");
  });
  return devices;
}

bool EmulatesWrites() {
  const char* text = secure_getenv("FENCELINE_NIC");
  const std::string_view nic = text != nullptr ? text : "";
  return nic.find("rdma=read") != nic.npos || nic.find("rdma=none") != nic.npos;
}

uint64_t Seed() {
  const char* chosen = secure_getenv("FENCELINE_SEED");
  return chosen != nullptr ? std::stoull(chosen) : 1;
}

std::string Pattern(size_t size, uint64_t seed) {
  internal::Random random(seed);
  std::string bytes(size + 8, '\0');
  for (size_t at = 0; at < size; at += 8) {
    const uint64_t word = random.Next();
    std::memcpy(&bytes[at], &word, 8);
  }
  bytes.resize(size);
  return bytes;
}

Rig::Rig(std::string device, uint64_t seed) : device_(std::move(device)) {
  driver_ = device_.starts_with("sim:")
                ? std::make_shared<internal::ClusterDriver>(
                      seed, internal::FindSimProfile(device_.substr(4)).value())
                : std::make_shared<internal::ClusterDriver>();
  driver_->oracle().set_listener([](const std::string& violation) { ADD_FAILURE() << violation; });
}

// Together, because each waits a moment for the others to acknowledge.
Rig::~Rig() {
  std::vector<std::jthread> closers;
  for (Node& node : nodes_) {
    if (!driver_->simulated()) closers.emplace_back([&node] { node.engine.Close(); });
  }
}

Engine& Rig::Start(const std::string& machine, EngineOptions options,
                   const internal::SimHardware& hardware,
                   const internal::ClusterDriver::Wrap& wrap) {
  Node& node = nodes_.emplace_back();
  if (!options.log_level) {
    options.log_level =
        secure_getenv("FENCELINE_LOG") != nullptr ? LogLevel::kDebug : LogLevel::kOff;
  }
  if (!options.on_event) {
    options.on_event = [&node](const Event& event) { node.events.push_back(event); };
  }
  if (driver_->simulated()) {
    std::optional<internal::Plan> plan;
    if (options.faults) plan = internal::ParsePlan(*options.faults).value();
    node.engine = driver_->Start(machine, options, hardware, plan, wrap).value();
  } else {
    node.engine = Open(device_, options).value();
    driver_->Add(machine, node.engine);
  }
  return node.engine;
}

const std::vector<Event>& Rig::events(const Engine& engine) const {
  return std::ranges::find(nodes_, &engine, [](const Node& node) { return &node.engine; })->events;
}

size_t Rig::Count(const Engine& engine, Event::Kind kind) const {
  return std::ranges::count(events(engine), kind, &Event::kind);
}

std::shared_ptr<Tracked> Track(rpc::Client& client, const rpc::Call& call) {
  auto tracked = std::make_shared<Tracked>();
  const auto on_response = [tracked](const rpc::Response& response) {
    EXPECT_EQ(++tracked->answers, 1);
    tracked->status = response.status;
    tracked->outcome = response.outcome;
    tracked->data = response.data.text();
  };
  const auto on_released = [tracked] {
    EXPECT_EQ(tracked->answers, 1);
    EXPECT_EQ(++tracked->releases, 1);
  };
  tracked->id = client.Start(call, on_response, on_released).value();
  return tracked;
}

Tracked Finish(Rig& rig, const std::shared_ptr<Tracked>& call) {
  EXPECT_TRUE(rig.RunUntil([&] { return call->releases > 0; }));
  return *call;
}

EchoServer::EchoServer(Engine& engine, const std::string& at, const rpc::ServerOptions& options)
    : engine(engine), address(engine.Listen(at).value()) {
  const auto handler = [this](rpc::Request request) {
    ++served;
    if (request.method() == kHold) {
      held.push_back(std::move(request));
    } else {
      (void)request.Reply(request.data());
    }
  };
  server = rpc::Server::Start(engine, options, handler).value();
}

rpc::Client ReadyClient(Rig& rig, Engine& engine, const rpc::ClientOptions& options) {
  rpc::Client client = rpc::Client::Connect(engine, options).value();
  // On a real device WaitUntilReady() would drive this engine alone.
  Status ready;
  if (rig.cluster() != nullptr) {
    ready = client.WaitUntilReady(kPatience);
  } else {
    EXPECT_TRUE(
        rig.RunUntil([&] { return (ready = client.WaitUntilReady(0s)).code() != Code::kTimeout; }));
  }
  EXPECT_TRUE(ready.ok()) << ready.message();
  return client;
}

}  // namespace fenceline::test
