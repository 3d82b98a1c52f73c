// POST requests through libcurl, which is loaded when it is first needed. All but Interrupt() is
// for one thread at a time.
#pragma once

#include <curl/curl.h>
#include <fenceline/directory.h>

#include <array>
#include <atomic>
#include <memory>
#include <optional>
#include <string>

#include "transport/base/clock.h"

namespace fenceline::internal {

class Http {
 public:
  // A request under way. Destroying it hangs up. It must not outlive its Http.
  class Exchange {
   public:
    explicit Exchange(Http& http) : http_(http) {}
    Exchange(const Exchange&) = delete;
    Exchange& operator=(const Exchange&) = delete;
    ~Exchange();

    // The HTTP status, once there is one.
    long code() const;

    std::string received;  // So far. The owner may take from it.
    std::optional<Status> end;

   private:
    friend class Http;
    Http& http_;
    CURL* handle_ = nullptr;
    curl_slist* headers_ = nullptr;
    std::array<char, CURL_ERROR_SIZE> problem_{};
  };

  static Result<std::unique_ptr<Http>> Open(const EtcdOptions& options);
  Http(CURLM* all, EtcdOptions options) : all_(all), options_(std::move(options)) {}
  Http(const Http&) = delete;
  Http& operator=(const Http&) = delete;
  ~Http();

  // With a timeout of zero it may last for ever.
  std::unique_ptr<Exchange> Post(const std::string& url, const std::string& body,
                                 const std::string& authorization, Duration timeout);
  // Moves every exchange on. Returns when something may have happened, or after `timeout`.
  void Wait(Duration timeout);

  // While it is set, Wait() returns at once.
  void Interrupt(bool interrupted = true);
  bool interrupted() const { return interrupted_; }

 private:
  CURLM* const all_;
  const EtcdOptions options_;
  std::atomic<bool> interrupted_ = false;
};

}  // namespace fenceline::internal
