// Stands between a client and a real etcd, so that a test can act between the client's writes.
#pragma once

#include <poll.h>

#include <list>

#include "tests/support/etcd.h"

namespace fenceline::test {

class EtcdRelay {
 public:
  // They run on the relay's thread, and nothing passes meanwhile. Writes count from 1.
  struct Hooks {
    std::function<void(int write)> before = [](int) {};
    // Once etcd has answered. With false, the answer is lost.
    std::function<bool(int write)> after = [](int) { return true; };
  };

  EtcdRelay(const EtcdServer& server, Hooks hooks)
      : hooks_(std::move(hooks)),
        server_(Loopback(std::stoi(server.url.substr(server.url.rfind(':') + 1)))) {
    sockaddr_in address = Loopback(0);
    socklen_t size = sizeof address;
    EXPECT_EQ(bind(listener_.get(), reinterpret_cast<sockaddr*>(&address), size), 0);
    EXPECT_EQ(listen(listener_.get(), SOMAXCONN), 0);
    getsockname(listener_.get(), reinterpret_cast<sockaddr*>(&address), &size);
    options.endpoints = {"http://127.0.0.1:" + std::to_string(ntohs(address.sin_port))};
    thread_ = std::jthread([this](const std::stop_token& stop) {
      for (; !stop.stop_requested(); std::this_thread::sleep_for(1ms)) {
        if (IsReadable(listener_)) Accept();
        std::erase_if(connections_, [this](Connection& one) { return !Forward(one); });
      }
    });
  }

  EtcdOptions options;

 private:
  using Descriptor = internal::Descriptor;

  struct Connection {
    Descriptor client;
    Descriptor server;
    int write = 0;  // The one that awaits its answer.
  };

  static sockaddr_in Loopback(int port) {
    return {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
  }

  static Descriptor Socket() { return Descriptor(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)); }

  static bool IsReadable(const Descriptor& socket) {
    pollfd one{.fd = socket.get(), .events = POLLIN};
    return poll(&one, 1, 0) == 1;
  }

  // Empty at the end.
  static std::string Receive(const Descriptor& socket) {
    std::string bytes(1 << 16, '\0');
    bytes.resize(std::max<ssize_t>(recv(socket.get(), bytes.data(), bytes.size(), 0), 0));
    return bytes;
  }

  static bool Send(const Descriptor& socket, const std::string& bytes) {
    return !bytes.empty() &&
           send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL) == std::ssize(bytes);
  }

  void Accept() {
    Connection one{Descriptor(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC)), Socket()};
    if (connect(one.server.get(), reinterpret_cast<const sockaddr*>(&server_), sizeof server_) == 0)
      connections_.push_back(std::move(one));
  }

  // Returns whether the connection goes on.
  bool Forward(Connection& one) {
    if (IsReadable(one.client)) {
      const std::string request = Receive(one.client);
      if (request.find("request_put") != std::string::npos) {
        one.write = ++writes_;
        hooks_.before(one.write);
      }
      if (!Send(one.server, request)) return false;
    }
    if (!IsReadable(one.server)) return true;
    if (one.write != 0 && !hooks_.after(std::exchange(one.write, 0))) return false;
    return Send(one.client, Receive(one.server));
  }

  const Hooks hooks_;
  const sockaddr_in server_;
  const Descriptor listener_ = Socket();
  std::list<Connection> connections_;
  int writes_ = 0;
  std::jthread thread_;
};

}  // namespace fenceline::test
