#include <fenceline/fenceline.h>

#include <fstream>
#include <iostream>
#include <string>

namespace stream = fenceline::stream;

int main() try {
  // The receiver, usually a process of its own. value() throws if a step failed.
  fenceline::Engine receiver_engine = fenceline::Open("tcp").value();
  const std::string address = receiver_engine.Listen("127.0.0.1:0").value();
  const stream::Receiver receiver =
      stream::Receiver::Start(receiver_engine, {}, [](stream::Incoming incoming) {
        // If this fails, the source is told why.
        (void)incoming.SaveTo("hello.txt");
      }).value();
  const fenceline::Runner runner(receiver_engine);  // A thread that drives the engine.

  // The source. A blocking call drives its engine by itself.
  fenceline::Engine engine = fenceline::Open("tcp").value();
  stream::Source source = stream::Source::Connect(engine, address).value();
  stream::Writer writer = source.Open("greeting").value();
  fenceline::Status status = writer.Append("hello, world\n");
  if (status.ok()) status = writer.Close();  // It succeeds once the file is whole and synced.
  if (!status.ok()) throw fenceline::Error(status);
  std::cout << std::ifstream("hello.txt").rdbuf();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
