#include "tools/exporter.h"

#include <event2/buffer.h>
#include <event2/event.h>
#include <event2/http.h>
#include <event2/listener.h>

#include <cerrno>
#include <cstdio>
#include <nlohmann/json.hpp>
#include <thread>

#include "tools/command.h"
#include "transport/base/errors.h"
#include "transport/base/signals.h"
#include "transport/base/text.h"
#include "transport/control/address.h"

namespace fenceline::tools {
namespace {

using internal::SocketAddress;

constexpr int kIdleSeconds = 30;
constexpr ev_ssize_t kMaxHeaderBytes = 16 << 10;

template <typename Object>
using Owned = std::unique_ptr<Object, void (*)(Object*)>;

}  // namespace

class Exporter::Server {
 public:
  Server(const std::string& address, const Engine& engine, Additions add)
      : engine_(engine), add_(std::move(add)) {
    if (!stop_ || events_ == nullptr || http_ == nullptr)
      throw Error(internal::SystemFailure("--metrics: cannot start", errno));
    Listen(address);
    evhttp_set_allowed_methods(http_.get(), EVHTTP_REQ_GET | EVHTTP_REQ_HEAD);
    evhttp_set_timeout(http_.get(), kIdleSeconds);
    evhttp_set_max_headers_size(http_.get(), kMaxHeaderBytes);
    evhttp_set_max_body_size(http_.get(), 0);
    evhttp_set_gencb(
        http_.get(),
        [](evhttp_request* request, void* self) { static_cast<Server*>(self)->Answer(request); },
        this);
    event_base_once(
        events_.get(), stop_.get(), EV_READ,
        [](evutil_socket_t, short, void* base) {
          event_base_loopbreak(static_cast<event_base*>(base));
        },
        events_.get(), nullptr);
    // Which includes SIGPIPE, from a client that has left.
    const internal::SignalsBlocked blocked;
    thread_ = std::jthread([this] { event_base_dispatch(events_.get()); });
  }
  ~Server() { eventfd_write(stop_.get(), 1); }

  const std::string& address() const { return address_; }

 private:
  void Listen(const std::string& typed) {
    const std::vector<SocketAddress> addresses =
        Flag("--metrics", internal::Resolve(Flag("--metrics", internal::ParseAddress(typed)),
                                            internal::Lookup::kMayBlock));
    for (SocketAddress address : addresses) {
      evconnlistener* listener =
          evconnlistener_new_bind(events_.get(), nullptr, nullptr,
                                  LEV_OPT_REUSEABLE | LEV_OPT_CLOSE_ON_EXEC | LEV_OPT_CLOSE_ON_FREE,
                                  -1, address.get(), static_cast<int>(address.size));
      if (listener == nullptr) continue;
      // Out of descriptors, it would spin and print.
      evconnlistener_set_error_cb(listener, [](evconnlistener*, void*) {
        std::this_thread::sleep_for(std::chrono::milliseconds(100));
      });
      evhttp_bind_listener(http_.get(), listener);
      getsockname(evconnlistener_get_fd(listener), address.get(), &address.size);
      address_ = address.ToString();
      return;
    }
    const int error = errno;
    const Status failure =
        internal::SystemFailure("--metrics: cannot listen on " + internal::Printable(typed), error);
    throw Error({failure.code(), failure.message() + "; give a free port of this machine"});
  }

  std::string StateText() const {
    auto state = nlohmann::json::parse(ToJson(EngineState::Of(engine_)));
    if (add_.progress) {
      const checkpoint::Progress progress = add_.progress();
      state["checkpoint"] = {{"name", progress.name},
                             {"bytes", progress.bytes},
                             {"total_bytes", progress.total_bytes},
                             {"waiting_for", progress.waiting_for}};
    }
    return state.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
  }

  void Answer(evhttp_request* request) const {
    const char* given = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(request));
    const std::string_view path = given != nullptr ? given : "";
    const auto reply = [&](int code, const char* type, const std::string& body) {
      evhttp_add_header(evhttp_request_get_output_headers(request), "Content-Type", type);
      evbuffer_add(evhttp_request_get_output_buffer(request), body.data(), body.size());
      evhttp_send_reply(request, code, nullptr, nullptr);
    };
    if (path == "/state") return reply(HTTP_OK, "application/json", StateText());
    if (path != "/metrics") return reply(HTTP_NOTFOUND, "text/plain", "try /metrics or /state\n");
    Metrics metrics = Metrics::Of(engine_);
    if (add_.metrics) add_.metrics(metrics);
    if (add_.progress) {
      const checkpoint::Progress progress = add_.progress();
      metrics.gauges["checkpoint_done_bytes"] = progress.bytes;
      metrics.gauges["checkpoint_listed_bytes"] = progress.total_bytes;
    }
    reply(HTTP_OK, "text/plain; version=0.0.4; charset=utf-8", ToPrometheus(metrics).value());
  }

  const Engine& engine_;
  const Additions add_;
  const internal::Descriptor stop_{eventfd(0, EFD_CLOEXEC)};
  const Owned<event_base> events_{event_base_new(), event_base_free};
  const Owned<evhttp> http_{events_ != nullptr ? evhttp_new(events_.get()) : nullptr, evhttp_free};
  std::string address_;
  std::jthread thread_;
};

Exporter::Exporter(const std::optional<std::string>& address, const Engine& engine, Additions add) {
  if (address) server_ = std::make_unique<Server>(*address, engine, std::move(add));
}

Exporter::~Exporter() = default;

void Exporter::Announce() const {
  if (server_) fmt::print(stderr, "metrics on http://{}/metrics\n", server_->address());
}

}  // namespace fenceline::tools
