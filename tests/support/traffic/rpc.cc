#include <fenceline/rpc.h>

#include "tests/support/traffic/kinds.h"

namespace fenceline::test {
namespace {

class RpcTraffic final : public Traffic {
 public:
  RpcTraffic(Engine& near, Engine& far, const TrafficOptions& options)
      : Traffic(near, far, options) {
    awaited_ = static_cast<int>(held_.size());
    server_ = Keep(server_part_, rpc::Server::Start(far, {}, [this](rpc::Request request) {
                                   Serve(std::move(request));
                                 }).value());
    client_ = Keep(client_part_, rpc::Client::Connect(near, {.shards = {far_.address},
                                                             .lanes = 1,
                                                             .slots_per_lane = 6,
                                                             .request_bytes = size_,
                                                             .response_bytes = size_})
                                     .value());
    for (uint32_t method = 1; method <= held_.size(); ++method)
      held_id_ = client_->Start({.method = method, .timeout = kForever}, kIgnore).value();
  }

  void Submit() override {
    const auto use = Use({&client_part_, near_.memory_part});
    if (!use) return;
    const size_t answer = Promise(client_part_, "on_response");
    const size_t release = Promise(client_part_, "on_released", Due::kInTheEnd);
    const auto on_response = [this, answer](const rpc::Response& response) {
      Kept(answer);
      CheckBytes(response.data.text());
      Answered(response.status);
    };
    const Status status =
        client_->Start(Call(), on_response, [this, release] { Kept(release); }).status();
    Made(answer, status);
    Made(release, status);
    Accepted(status);
  }

  Status Exercise() override {
    rpc::Future future = client_->Submit(Call());
    const Status invoked = client_->Invoke(Call()).status;
    const Status submitted = future.get().status;
    return invoked.ok() ? submitted : invoked;
  }

  void CallInherited() override {
    FL_EXPECT_CLOSED(rpc::Client::Connect(near_.engine, {.shards = {far_.address}}));
    FL_EXPECT_CLOSED(rpc::Server::Start(near_.engine, {}, kIgnore));
    FL_EXPECT_CLOSED(client_->Start(Call(), kIgnore));
    FL_EXPECT_CLOSED(client_->Invoke(Call()).status);
    FL_EXPECT_CLOSED(client_->Submit(Call()).get().status);
    FL_EXPECT_CLOSED(client_->WaitUntilReady(kForever));
    if (client_->Cancel(held_id_)) Violate("a child cancelled its parent's call");
    FL_EXPECT_CLOSED(server_->Drain(kForever));
    FL_EXPECT_CLOSED(held_[0]->Reply("child"));
    FL_EXPECT_CLOSED(held_[1]->Gather(*far_.memory, {}));
    FL_EXPECT_CLOSED(held_[2]->Fail("child"));
  }

 private:
  rpc::Call Call() const {
    return {.request = payload(), .timeout = options_.timeout, .memory = near_.memory};
  }

  void Serve(rpc::Request request) {
    Heard(server_part_, "the handler");
    const size_t index = request.method() - 1;
    if (index >= held_.size()) {
      // It is refused if the caller has gone.
      (void)request.Reply(request.data());
    } else if (const auto use = Use({&requests_part_})) {
      held_[index] = Keep(requests_part_, std::move(request));
      --awaited_;
    }
  }

  Part& server_part_ = AddPart("Server", far_);
  Part& requests_part_ = AddPart("Requests", far_);
  Part& client_part_ = AddPart("Client", near_, Frees::kMemory);
  rpc::Server* server_ = nullptr;
  rpc::Client* client_ = nullptr;
  std::array<rpc::Request*, 4> held_{};
  rpc::CallId held_id_{};
};

}  // namespace

std::unique_ptr<Traffic> StartRpcTraffic(Engine& near, Engine& far, const TrafficOptions& options) {
  return std::make_unique<RpcTraffic>(near, far, options);
}

}  // namespace fenceline::test
