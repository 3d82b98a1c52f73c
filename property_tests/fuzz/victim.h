// A live server and client in a simulated cluster, with a call in flight, for the fuzzers to feed.
#pragma once

#include <fenceline/rpc.h>

#include <deque>

#include "property_tests/fuzz/input.h"
#include "simulation/driver.h"

namespace fenceline::internal {

class Victim {
 public:
  // `wrap` is put on the server's engine, or on the client's.
  Victim(bool feed_the_server, const ClusterDriver::Wrap& wrap)
      : server_engine_(Start("server", feed_the_server ? wrap : ClusterDriver::Wrap())),
        client_engine_(Start("client", feed_the_server ? ClusterDriver::Wrap() : wrap)),
        incarnation_(
            Access::loop(feed_the_server ? server_engine_ : client_engine_)->core().incarnation()) {
    const auto handler = [this](rpc::Request request) {
      request.method() == 1 ? held_.push_back(std::move(request))
                            : void(request.Reply(request.data()));
    };
    server_ =
        rpc::Server::Start(server_engine_, {.max_slot_memory_bytes = 1 << 20}, handler).value();
    client_ =
        rpc::Client::Connect(client_engine_, {.shards = {server_engine_.Listen("server:1").value()},
                                              .lanes = 1,
                                              .slots_per_lane = 3,
                                              .request_bytes = 600,
                                              .response_bytes = 600})
            .value();
    client_.Start({.method = 1}, [this](const rpc::Response&) { ++answers_; }).value();
    cluster_->RunUntil([&] { return !held_.empty(); }, std::chrono::milliseconds(5));
  }

  // Whatever was fed, no rule was broken, and the call has one answer.
  ~Victim() {
    cluster_->RunFor(std::chrono::milliseconds(2));
    client_ = {};
    AbortOn(cluster_->oracle().violations());
    FL_CHECK(answers_ == 1);
  }

  // Of the engine that is fed.
  Incarnation incarnation() const { return incarnation_; }

  void Step() {
    server_engine_.Wake();
    client_engine_.Wake();
    cluster_->RunFor(std::chrono::microseconds(30));
  }

 private:
  Engine Start(const char* machine, const ClusterDriver::Wrap& wrap) {
    return cluster_->Start(machine, {.log_level = LogLevel::kOff}, {.mtu_bytes = 512}, Plan(), wrap)
        .value();
  }

  const std::shared_ptr<ClusterDriver> cluster_ =
      std::make_shared<ClusterDriver>(1, FindSimProfile("srd").value());
  Engine server_engine_;
  Engine client_engine_;
  Incarnation incarnation_;
  int answers_ = 0;
  std::deque<rpc::Request> held_;
  rpc::Server server_;
  rpc::Client client_;
};

}  // namespace fenceline::internal
