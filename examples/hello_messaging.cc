#include <fenceline/fenceline.h>

#include <iostream>
#include <optional>
#include <string>
#include <vector>

namespace messaging = fenceline::messaging;

int main() try {
  // The listener, usually a process of its own. value() throws if a step failed.
  fenceline::Engine listener_engine = fenceline::Open("tcp").value();
  const std::string address = listener_engine.Listen("127.0.0.1:0").value();
  std::vector<messaging::Connection> accepted;
  const auto print = [](const messaging::Message& message) { std::cout << message.data.text(); };
  const messaging::Listener listener =
      messaging::Listener::Start(listener_engine, {}, [&](messaging::Request request) {
        auto connection = request.Accept({.on_message = print});
        if (connection.ok()) accepted.push_back(std::move(*connection));
      }).value();
  const fenceline::Runner runner(listener_engine);  // A thread that drives the engine.

  // The sender need not wait for the connection to be established.
  fenceline::Engine engine = fenceline::Open("tcp").value();
  std::optional<fenceline::Status> end;
  const auto on_end = [&](const fenceline::Status& status) { end = status; };
  messaging::Connection connection =
      messaging::Connection::Connect(engine, address, {.on_refused = on_end, .on_closed = on_end})
          .value();
  for (const char* text : {"hello, ", "world\n"}) {
    const fenceline::Status sent = connection.Send({.data = text});
    if (!sent.ok()) throw fenceline::Error(sent);  // After kBusy, wait for on_writable.
  }
  connection.Close();  // It succeeds once the peer has had every message.
  engine.RunUntil([&] { return end.has_value(); });
  if (end && !end->ok()) throw fenceline::Error(*end);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
