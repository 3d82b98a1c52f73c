#pragma once

#include <memory>
#include <utility>

#include "transport/core/control_plane.h"

namespace fenceline::internal {

// Passes everything on, in both directions. Override what you want to see or change.
class ControlDecorator : public ControlPlane, protected ControlPlane::Sink {
 public:
  explicit ControlDecorator(std::unique_ptr<ControlPlane> inner) : inner_(std::move(inner)) {}

  std::optional<Result<std::string>> Listen(std::string_view address) override {
    return inner_->Listen(address);
  }
  Status CheckAddress(std::string_view address) const override {
    return inner_->CheckAddress(address);
  }
  ChannelId Dial(std::string_view address) override { return inner_->Dial(address); }
  void Send(ChannelId channel, std::string_view frame) override { inner_->Send(channel, frame); }
  void KeepAlive(ChannelId channel, Duration interval) override {
    inner_->KeepAlive(channel, interval);
  }
  void Close(ChannelId channel) override { inner_->Close(channel); }
  void Poll(TimePoint now, ControlPlane::Sink& sink) override {
    sink_ = &sink;
    inner_->Poll(now, *this);
  }
  Duration Arm(TimePoint now, Waits& descriptors) override { return inner_->Arm(now, descriptors); }

 protected:
  void OnDialling(ChannelId channel, DialStep step, std::string_view subject) override {
    sink_->OnDialling(channel, step, subject);
  }
  void OnBusy(ChannelId channel) override { sink_->OnBusy(channel); }
  void OnDialled(ChannelId channel, const Ends& ends) override { sink_->OnDialled(channel, ends); }
  void OnAccepted(ChannelId channel, const Ends& ends) override {
    sink_->OnAccepted(channel, ends);
  }
  void OnFrame(ChannelId channel, std::string_view frame) override {
    sink_->OnFrame(channel, frame);
  }
  void OnClosed(ChannelId channel, const Status& reason) override {
    sink_->OnClosed(channel, reason);
  }
  void OnStranger(std::string_view remote, const Status& reason) override {
    sink_->OnStranger(remote, reason);
  }
  bool OnLinkSocket(Descriptor& socket, std::string_view token) override {
    return sink_->OnLinkSocket(socket, token);
  }

 private:
  const std::unique_ptr<ControlPlane> inner_;
  ControlPlane::Sink* sink_ = nullptr;
};

}  // namespace fenceline::internal
