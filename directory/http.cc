#include "directory/http.h"

#include <algorithm>

#include "hw/own_call.h"
#include "hw/shared_library.h"
#include "transport/base/check.h"
#include "transport/base/errors.h"
#include "transport/base/signals.h"

namespace fenceline::internal {
namespace {

// A list of a million members has less.
constexpr size_t kMaxResponseBytes = size_t{1} << 30;
constexpr long kKeepAliveSeconds = 3;

// clang-format off
#define FL_CURL_FUNCTIONS(X) \
  X(global_init) X(easy_init) X(easy_setopt) X(easy_getinfo) X(easy_strerror) X(easy_cleanup) \
  X(slist_append) X(slist_free_all) X(multi_init) X(multi_add_handle) X(multi_remove_handle) \
  X(multi_perform) X(multi_poll) X(multi_wakeup) X(multi_info_read) X(multi_cleanup)
// clang-format on

struct Libcurl {
// NOLINTNEXTLINE(bugprone-macro-parentheses): it is a name.
#define FL_DECLARE(name) decltype(&curl_##name) name = nullptr;
  FL_CURL_FUNCTIONS(FL_DECLARE)
#undef FL_DECLARE
};

const Result<Libcurl>& LoadLibcurl() {
  static const auto* const loaded = new Result<Libcurl>([]() -> Result<Libcurl> {
    SharedLibrary library({"libcurl", "libcurl.so.4", "FENCELINE_LIBCURL", "libcurl4"});
    Libcurl curl;
#define FL_FIND(name) library.Find(curl.name, "curl_" #name);
    FL_CURL_FUNCTIONS(FL_FIND)
#undef FL_FIND
    if (!library.status().ok()) return library.status();
    ImportTable imports(reinterpret_cast<const void*>(curl.multi_perform));
    Supervise(Supervised::kLibcurl, imports);
    if (!imports.status().ok()) return imports.status();
    const CURLcode code = curl.global_init(CURL_GLOBAL_DEFAULT);
    if (code == CURLE_OK) return curl;
    return Failure(Code::kUnavailable, "libcurl does not start: {}", curl.easy_strerror(code));
  }());
  return *loaded;
}

const Libcurl& Curl() { return *LoadLibcurl(); }

// Around a call that may open or use a socket. Some TLS libraries write with no MSG_NOSIGNAL.
class SocketCall {
 public:
  SocketCall() = default;
  SocketCall(const SocketCall&) = delete;
  SocketCall& operator=(const SocketCall&) = delete;
  ~SocketCall() {
    if (was_pending_) return;
    sigset_t pipe;
    sigemptyset(&pipe);
    sigaddset(&pipe, SIGPIPE);
    const timespec at_once{};
    sigtimedwait(&pipe, nullptr, &at_once);
  }

 private:
  static bool IsPipePending() {
    sigset_t pending;
    return sigpending(&pending) == 0 && sigismember(&pending, SIGPIPE) == 1;
  }

  const OwnCall own_;
  const SignalsBlocked blocked_;
  const bool was_pending_ = IsPipePending();
};

size_t Collect(const char* data, size_t /*one*/, size_t bytes, void* text) {
  auto& received = *static_cast<std::string*>(text);
  if (received.size() + bytes > kMaxResponseBytes) return 0;
  received.append(data, bytes);
  return bytes;
}

Status FailureOf(CURLcode code, const char* detail) {
  const std::string_view reason = *detail != '\0' ? detail : Curl().easy_strerror(code);
  switch (code) {
    case CURLE_OK: return {};
    case CURLE_URL_MALFORMAT:
      return Failure(Code::kInvalidArgument, "{}; write it as http://HOST:PORT", reason);
    case CURLE_SSL_CERTPROBLEM:
    case CURLE_SSL_CACERT_BADFILE:
      return Failure(Code::kInvalidArgument, "{}; check ca_file, certificate_file and key_file",
                     reason);
    case CURLE_PEER_FAILED_VERIFICATION:
      return Failure(Code::kRefused, "{}; check ca_file and the endpoint's name", reason);
    default:
      return Failure(
          Code::kUnavailable,
          "{}; check that it runs there, and whether it needs https or a client certificate",
          reason);
  }
}

long Milliseconds(Duration time) {
  return std::chrono::ceil<std::chrono::milliseconds>(time).count();
}

}  // namespace

Http::Exchange::~Exchange() {
  const SocketCall call;
  Curl().multi_remove_handle(http_.all_, handle_);
  Curl().easy_cleanup(handle_);
  Curl().slist_free_all(headers_);
}

long Http::Exchange::code() const {
  long code = 0;
  Curl().easy_getinfo(handle_, CURLINFO_RESPONSE_CODE, &code);
  return code;
}

Result<std::unique_ptr<Http>> Http::Open(const EtcdOptions& options) {
  if (!LoadLibcurl().ok()) return LoadLibcurl().status();
  const OwnCall call;
  CURLM* all = Curl().multi_init();
  if (all == nullptr) return SystemFailure("libcurl does not start", errno);
  return std::make_unique<Http>(all, options);
}

Http::~Http() {
  const SocketCall call;
  Curl().multi_cleanup(all_);
}

std::unique_ptr<Http::Exchange> Http::Post(const std::string& url, const std::string& body,
                                           const std::string& authorization, Duration timeout) {
  auto exchange = std::make_unique<Exchange>(*this);
  exchange->handle_ = Curl().easy_init();
  FL_CHECK(exchange->handle_ != nullptr);
  // Without the last, a server that is cut off from the others keeps a watch open and says nothing.
  for (const std::string& header : {"Authorization: " + authorization, std::string("Expect:"),
                                    std::string("Grpc-Metadata-hasleader: true")}) {
    exchange->headers_ = Curl().slist_append(exchange->headers_, header.c_str());
  }
  const auto set = [&](CURLoption option, auto value) {
    Curl().easy_setopt(exchange->handle_, option, value);
  };
  set(CURLOPT_URL, url.c_str());
  set(CURLOPT_COPYPOSTFIELDS, body.c_str());
  set(CURLOPT_HTTPHEADER, exchange->headers_);
  // etcd would take HTTP/2 for gRPC, and a proxy that is meant for the web cannot reach it.
  set(CURLOPT_HTTP_VERSION, long{CURL_HTTP_VERSION_1_1});
  set(CURLOPT_PROXY, "");
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_TIMEOUT_MS, Milliseconds(timeout));
  set(CURLOPT_TCP_KEEPALIVE, 1L);
  set(CURLOPT_TCP_KEEPIDLE, kKeepAliveSeconds);
  set(CURLOPT_TCP_KEEPINTVL, kKeepAliveSeconds);
  for (const auto& [option, file] : {std::pair(CURLOPT_CAINFO, &options_.ca_file),
                                     {CURLOPT_SSLCERT, &options_.certificate_file},
                                     {CURLOPT_SSLKEY, &options_.key_file}}) {
    if (!file->empty()) set(option, file->c_str());
  }
  if (!options_.ca_file.empty()) set(CURLOPT_CAPATH, static_cast<const char*>(nullptr));
  set(CURLOPT_WRITEFUNCTION, Collect);
  set(CURLOPT_WRITEDATA, &exchange->received);
  set(CURLOPT_ERRORBUFFER, exchange->problem_.data());
  set(CURLOPT_PRIVATE, exchange.get());
  Curl().multi_add_handle(all_, exchange->handle_);
  return exchange;
}

void Http::Wait(Duration timeout) {
  if (interrupted_) return;
  int count = 0;
  const long limit = Milliseconds(std::clamp<Duration>(timeout, {}, std::chrono::hours(1)));
  Curl().multi_poll(all_, nullptr, 0, static_cast<int>(limit), nullptr);
  const SocketCall call;
  Curl().multi_perform(all_, &count);
  while (const CURLMsg* message = Curl().multi_info_read(all_, &count)) {
    Exchange* exchange = nullptr;
    Curl().easy_getinfo(message->easy_handle, CURLINFO_PRIVATE, &exchange);
    exchange->end = FailureOf(message->data.result, exchange->problem_.data());
  }
}

void Http::Interrupt(bool interrupted) {
  interrupted_ = interrupted;
  Curl().multi_wakeup(all_);
}

}  // namespace fenceline::internal
