#include <fenceline/fenceline.h>

#include <iostream>
#include <string>

namespace token = fenceline::token;

int main() try {
  // The client issues a token for its buffer. value() throws if a step failed.
  fenceline::Engine client_engine = fenceline::Open("tcp").value();
  token::Agent client = token::Agent::Start(client_engine).value();
  const token::Buffer buffer = client.Allocate(12).value();
  token::Token issued = client.Issue(buffer.memory(), token::Access::kWrite).value();
  const fenceline::Runner runner(client_engine);  // A thread that drives the engine.

  // The server, usually a process of its own, needs only the token's text.
  std::string object = "hello, world";
  fenceline::Engine engine = fenceline::Open("tcp").value();
  const fenceline::Memory memory = engine.Register(object.data(), object.size()).value();
  token::Agent server = token::Agent::Start(engine).value();
  const fenceline::Status status = server.Run(
      {.op = token::Op::kWrite, .token = issued.text(), .memory = &memory, .bytes = object.size()});
  if (!status.ok()) throw fenceline::Error(status);

  issued = {};  // The client revokes the token. No server touches the buffer after this.
  std::cout << fenceline::Bytes(buffer.bytes()).text() << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
