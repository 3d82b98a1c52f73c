// An object server and its client. HTTP carries the request and a token, and the server moves the
// bytes by RDMA. A server that cannot use the token answers 501, and the client falls back to HTTP.
//
//   object_store serve PORT [DEVICE]            on loopback; port 0 picks one, and prints it
//   object_store put PORT NAME [DEVICE] <FILE
//   object_store get PORT NAME [DEVICE] >FILE
#include <fenceline/fenceline.h>
#include <httplib.h>

#include <cstring>
#include <iostream>
#include <map>
#include <mutex>
#include <sstream>
#include <string>
#include <vector>

namespace {

namespace token = fenceline::token;
using fenceline::Code;
using fenceline::Status;

constexpr const char* kToken = "x-amz-rdma-token";
constexpr const char* kReply = "x-amz-rdma-reply";
constexpr const char* kTransferred = "x-amz-rdma-bytes-transferred";
constexpr size_t kLargestObject = size_t{1} << 30;

struct Rdma {
  explicit Rdma(const std::string& device) : engine(fenceline::Open(device).value()) {}

  fenceline::Engine engine;
  token::Agent agent = token::Agent::Start(engine).value();
  const fenceline::Runner runner{engine};
};

Status Move(Rdma& rdma, token::Op op, const std::string& text, std::string& object) {
  // An empty object has no memory to register, and its token is still checked.
  if (object.empty()) return rdma.agent.Run({.op = op, .token = text});
  const auto memory = rdma.engine.Register(object.data(), object.size());
  if (!memory.ok()) return memory.status();
  return rdma.agent.Run({.op = op, .token = text, .memory = &*memory, .bytes = object.size()});
}

void Reply(httplib::Response& response, const Status& status, size_t bytes) {
  response.status = status.ok()                               ? 200
                    : status.code() == Code::kUnsupported     ? 501
                    : status.code() == Code::kInvalidArgument ? 400
                                                              : 503;
  response.set_header(kReply, std::to_string(response.status));
  if (status.ok()) response.set_header(kTransferred, std::to_string(bytes));
  response.set_content(status.message(), "text/plain");
}

int Serve(int port, const std::string& device) {
  Rdma rdma(device);
  std::mutex lock;
  std::map<std::string, std::shared_ptr<std::string>> objects;
  httplib::Server server;
  server.set_payload_max_length(kLargestObject);

  server.Put("/(.+)", [&](const httplib::Request& request, httplib::Response& response) {
    const auto object = std::make_shared<std::string>(request.body);
    if (request.has_header(kToken)) {
      const std::string text = request.get_header_value(kToken);
      const auto fields = token::Parse(text);
      Status status = fields.status();
      if (status.ok() && fields->window_size > kLargestObject)
        status = {Code::kInvalidArgument, "an object has at most 1 GiB"};
      if (status.ok()) object->resize(fields->window_size);
      if (status.ok()) status = Move(rdma, token::Op::kRead, text, *object);
      Reply(response, status, object->size());
      if (!status.ok()) return;
    }
    const std::lock_guard guard(lock);
    objects[request.path] = object;
  });

  server.Get("/(.+)", [&](const httplib::Request& request, httplib::Response& response) {
    std::unique_lock guard(lock);
    const auto found = objects.find(request.path);
    const std::shared_ptr<std::string> object = found != objects.end() ? found->second : nullptr;
    guard.unlock();
    if (object == nullptr) {
      response.status = 404;
    } else if (request.has_header(kToken)) {
      Reply(response, Move(rdma, token::Op::kWrite, request.get_header_value(kToken), *object),
            object->size());
    } else {
      response.set_content(*object, "application/octet-stream");
    }
  });

  if (port == 0) {
    port = server.bind_to_any_port("127.0.0.1");
  } else if (!server.bind_to_port("127.0.0.1", port)) {
    port = -1;
  }
  if (port < 0) throw std::runtime_error("cannot listen on that port; choose another");
  std::cout << port << '\n' << std::flush;
  return server.listen_after_bind() ? 0 : 1;
}

// Throws unless the server did it, or wants plain HTTP.
bool WentByRdma(const httplib::Result& result) {
  if (!result) throw std::runtime_error("the server did not answer; check its port");
  if (result->status != 200 && result->status != 501) {
    throw std::runtime_error("the server answered " + std::to_string(result->status) + " " +
                             result->body);
  }
  return result->get_header_value(kReply) == "200";
}

void Put(Rdma& rdma, httplib::Client& http, const std::string& path) {
  std::ostringstream input;
  input << std::cin.rdbuf();
  const std::string object = std::move(input).str();
  const token::Buffer buffer = rdma.agent.Allocate(object.size() + 1).value();
  std::memcpy(buffer.bytes().data(), object.data(), object.size());
  const token::Token lent =
      rdma.agent.Issue(buffer.memory(), token::Access::kRead, 0, object.size()).value();
  const bool by_rdma =
      WentByRdma(http.Put(path, {{kToken, lent.text()}}, "", "application/octet-stream"));
  if (!by_rdma) WentByRdma(http.Put(path, object, "application/octet-stream"));
  std::cerr << "put " << object.size() << " bytes by " << (by_rdma ? "RDMA" : "HTTP") << '\n';
}

void Get(Rdma& rdma, httplib::Client& http, const std::string& path) {
  const httplib::Result head = http.Head(path);
  WentByRdma(head);
  const size_t size = std::stoull("0" + head->get_header_value("Content-Length"));
  const token::Buffer buffer = rdma.agent.Allocate(size + 1).value();
  token::Token lent = rdma.agent.Issue(buffer.memory(), token::Access::kWrite, 0, size).value();
  const httplib::Result first = http.Get(path, {{kToken, lent.text()}});
  // Had the request timed out, the server could still be writing. After this it cannot.
  lent = {};
  const bool by_rdma = WentByRdma(first);
  std::string object;
  if (by_rdma) {
    const size_t bytes = std::min<size_t>(size, std::stoull(first->get_header_value(kTransferred)));
    object.assign(reinterpret_cast<const char*>(buffer.bytes().data()), bytes);
  } else if (first->status == 200) {
    object = first->body;  // It has ignored the token.
  } else {
    const httplib::Result second = http.Get(path);
    WentByRdma(second);
    object = second->body;
  }
  std::cout << object << std::flush;
  std::cerr << "got " << object.size() << " bytes by " << (by_rdma ? "RDMA" : "HTTP") << '\n';
}

}  // namespace

int main(int argc, char** argv) try {
  std::vector<std::string> words(argv, argv + argc);
  words.resize(5);
  if (argc >= 3 && words[1] == "serve") return Serve(std::stoi(words[2]), words[3]);
  if (argc < 4 || (words[1] != "put" && words[1] != "get")) {
    std::cerr << "usage: object_store serve PORT [DEVICE], or put|get PORT NAME [DEVICE]\n";
    return 2;
  }
  Rdma rdma(words[4]);
  httplib::Client http("127.0.0.1", std::stoi(words[2]));
  http.set_read_timeout(std::chrono::seconds(30));
  const std::string path = "/" + words[3];
  words[1] == "put" ? Put(rdma, http, path) : Get(rdma, http, path);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
