#include "directory/etcd.h"

#include <sodium.h>

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>

#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::internal {
namespace {

using Json = nlohmann::json;
using Clock = std::chrono::steady_clock;

constexpr long kHttpOk = 200;
constexpr long kHttpUnauthorized = 401;
constexpr long kHttpForbidden = 403;

std::string ToBase64(std::string_view bytes) {
  std::string text(sodium_base64_encoded_len(bytes.size(), sodium_base64_VARIANT_ORIGINAL), '\0');
  sodium_bin2base64(text.data(), text.size(), reinterpret_cast<const unsigned char*>(bytes.data()),
                    bytes.size(), sodium_base64_VARIANT_ORIGINAL);
  text.pop_back();
  return text;
}

// The gateway leaves out what is empty, zero or false. No other server's answer throws here either.
const Json& Field(const Json& object, const char* name) {
  static const Json* const none = new Json;
  const auto found = object.find(name);
  return found != object.end() ? *found : *none;
}

std::string TextIn(const Json& object, const char* name) {
  const Json& field = Field(object, name);
  return field.is_string() ? field.get<std::string>() : std::string();
}

std::string BytesIn(const Json& object, const char* name) {
  const std::string text = TextIn(object, name);
  std::string bytes(text.size(), '\0');
  size_t size = 0;
  sodium_base642bin(reinterpret_cast<unsigned char*>(bytes.data()), bytes.size(), text.data(),
                    text.size(), nullptr, &size, nullptr, sodium_base64_VARIANT_ORIGINAL);
  bytes.resize(size);
  return bytes;
}

// 64-bit numbers come as text.
int64_t NumberIn(const Json& object, const char* name) {
  const std::string text = TextIn(object, name);
  int64_t number = 0;
  std::from_chars(text.data(), text.data() + text.size(), number);
  return number;
}

std::string Dump(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace

Etcd::Entry Etcd::View::Find(const std::string& key) const {
  const auto found = entries.find(key);
  return found != entries.end() ? found->second : Entry();
}

Etcd::Etcd(EtcdOptions options, std::string prefix)
    : options_(std::move(options)),
      prefix_(std::move(prefix)),
      http_(Http::Open(options_).value()) {}

void Etcd::Fail(const Status& status) {
  const Status named = Failure(status.code(), "etcd at {}: {}",
                               Printable(options_.endpoints[endpoint_]), status.message());
  if (!interrupted()) endpoint_ = (endpoint_ + 1) % options_.endpoints.size();
  token_.clear();
  watch_ = nullptr;
  throw Error(named);
}

Json Etcd::Read(const Http::Exchange& exchange, std::string_view text) {
  Json answer = Json::parse(text, nullptr, false);
  if (exchange.code() == kHttpOk && answer.is_object() && !answer.contains("error")) {
    // A stream wraps each of its answers.
    return std::move(answer.contains("result") ? answer["result"] : answer);
  }
  const std::string reason = TextIn(answer, "message") + TextIn(Field(answer, "error"), "message");
  if (text.find("CommonName") != std::string_view::npos) {
    Fail(
        {Code::kRefused,
         "its gateway takes no client certificate that has a CommonName; use one without, and give "
         "a user and a password"});
  }
  if (reason.empty()) {
    Fail(Failure(
        Code::kUnavailable,
        "HTTP status {} and '{}' are not from etcd 3.4 or later; check the endpoint and its scheme",
        exchange.code(), Printable(Trim(text), 80)));
  }
  const bool refused = exchange.code() == kHttpUnauthorized || exchange.code() == kHttpForbidden ||
                       reason.find("authentication") != std::string::npos ||
                       reason.find("user name") != std::string::npos;
  if (!refused) Fail({Code::kUnavailable, Printable(reason)});
  Fail(Failure(Code::kRefused,
               "{}; check the user, the password, and that role's rights under '{}'",
               Printable(reason), Printable(prefix_)));
}

std::unique_ptr<Http::Exchange> Etcd::Ask(const std::string& path, const Json& request) {
  const TimePoint start = Clock::now();
  const Duration timeout =
      std::clamp<Duration>(Until(start, deadline_), std::chrono::milliseconds(1), patience_);
  auto exchange =
      http_->Post(options_.endpoints[endpoint_] + "/v3/" + path, Dump(request), token_, timeout);
  while (!exchange->end && !interrupted()) http_->Wait(timeout);
  const Status end = exchange->end.value_or(Status(Code::kCancelled, "interrupted"));
  if (end.ok()) return exchange;
  // A refused connection says nothing of how slow etcd is.
  const bool was_slow = Clock::now() - start > patience_ / 2;
  if (was_slow && ++slow_calls_ % options_.endpoints.size() == 0 && patience_ < kUsualPatience)
    patience_ = std::min(2 * patience_, kUsualPatience);
  Fail(end);
}

Json Etcd::Call(const std::string& path, const Json& request) {
  if (options_.user.empty() || !token_.empty()) {
    const auto exchange = Ask(path, request);
    // Otherwise the token has expired, and the request was not carried out.
    if (token_.empty() || exchange->code() != kHttpUnauthorized)
      return Read(*exchange, exchange->received);
    token_.clear();
  }
  const auto login =
      Ask("auth/authenticate", {{"name", options_.user}, {"password", options_.password}});
  token_ = Printable(TextIn(Read(*login, login->received), "token"), 65536);
  const auto exchange = Ask(path, request);
  return Read(*exchange, exchange->received);
}

int64_t Etcd::GrantLease(std::chrono::seconds life) {
  const int64_t lease = NumberIn(Call("lease/grant", {{"TTL", life.count()}}), "ID");
  if (lease == 0) Fail({Code::kUnavailable, "it grants no lease; check that this is etcd"});
  return lease;
}

bool Etcd::RenewLease(int64_t lease) {
  return NumberIn(Call("lease/keepalive", {{"ID", std::to_string(lease)}}), "TTL") > 0;
}

// A prefix or a folder ends in '/', which '0' follows.
Json Etcd::Range(std::string_view folder) const {
  const std::string start = prefix_ + std::string(folder);
  return {{"key", ToBase64(start)},
          {"range_end", ToBase64(start.substr(0, start.size() - 1) + "0")}};
}

void Etcd::Apply(const Json& pair, bool deleted, View& view) const {
  const std::string key = BytesIn(pair, "key");
  if (!key.starts_with(prefix_)) return;
  const int64_t revision = NumberIn(pair, "mod_revision");
  view.revision = std::max(view.revision, revision);
  if (deleted) {
    view.entries.erase(key.substr(prefix_.size()));
  } else {
    view.entries[key.substr(prefix_.size())] = {BytesIn(pair, "value"), revision,
                                                NumberIn(pair, "lease")};
  }
}

Etcd::View Etcd::List() {
  watch_ = nullptr;
  const Json answer = Call("kv/range", Range());
  View view{.entries = {}, .revision = NumberIn(Field(answer, "header"), "revision")};
  for (const Json& pair : Field(answer, "kvs")) Apply(pair, false, view);
  return view;
}

Etcd::Sample Etcd::ListSome(const std::vector<Part>& parts) {
  watch_ = nullptr;
  Json reads = Json::array();
  for (const Part& part : parts) {
    Json range =
        part.is_folder ? Range(part.key) : Json{{"key", ToBase64(prefix_ + std::string(part.key))}};
    if (part.newest != 0)
      range.update({{"sort_target", "MOD"}, {"sort_order", "DESCEND"}, {"limit", part.newest}});
    reads.push_back({{"request_range", range}});
  }
  const Json answer = Call("kv/txn", {{"success", reads}});
  Sample sample;
  sample.view.revision = NumberIn(Field(answer, "header"), "revision");
  for (const Json& response : Field(answer, "responses")) {
    const Json& found = Field(response, "response_range");
    for (const Json& pair : Field(found, "kvs")) Apply(pair, false, sample.view);
    sample.in_last_part = NumberIn(found, "count");
  }
  return sample;
}

bool Etcd::Commit(const std::map<std::string, int64_t>& unchanged,
                  const std::vector<Change>& changes) {
  Json request{{"compare", Json::array()}, {"success", Json::array()}};
  for (const auto& [key, revision] : unchanged) {
    request["compare"].push_back({{"key", ToBase64(prefix_ + key)},
                                  {"target", "MOD"},
                                  {"mod_revision", std::to_string(revision)}});
  }
  for (const Change& change : changes) {
    Json fields{{"key", ToBase64(prefix_ + change.key)}};
    if (change.value)
      fields.update({{"value", ToBase64(*change.value)}, {"lease", std::to_string(change.lease)}});
    request["success"].push_back({{change.value ? "request_put" : "request_delete_range", fields}});
  }
  return Field(Call("kv/txn", request), "succeeded") == true;
}

bool Etcd::Follow(View& view, Duration timeout) {
  if (watch_ == nullptr) {
    Json range = Range();
    // Not the next revision: etcd 3.4 and 3.5 lose a deletion at which they have compacted.
    range["start_revision"] = std::to_string(view.revision);
    watch_ = http_->Post(options_.endpoints[endpoint_] + "/v3/watch",
                         Dump({{"create_request", range}}), token_, {});
  }
  std::string& text = watch_->received;
  if (text.find('\n') == std::string::npos && !watch_->end) http_->Wait(timeout);
  bool news = false;
  for (size_t end = 0; (end = text.find('\n')) != std::string::npos; text.erase(0, end + 1)) {
    const Json answer = Read(*watch_, std::string_view(text).substr(0, end));
    if (NumberIn(answer, "compact_revision") != 0) {
      view = List();
      return true;
    }
    if (Field(answer, "canceled") == true) {
      Fail(Failure(Code::kUnavailable, "it ended the watch: {}",
                   Printable(TextIn(answer, "cancel_reason"))));
    }
    for (const Json& event : Field(answer, "events")) {
      Apply(Field(event, "kv"), TextIn(event, "type") == "DELETE", view);
      news = true;
    }
  }
  if (const std::optional<Status> end = watch_->end) {
    if (!end->ok()) Fail(*end);
    // The gateway of etcd 3.4 and 3.5 puts no newline after a stream's error.
    if (!text.empty()) Read(*watch_, text);
    Fail({Code::kUnavailable, "it ended the watch"});
  }
  return news;
}

void Etcd::Rest(Duration time) {
  const TimePoint end = Later(Clock::now(), time);
  while (!interrupted() && Clock::now() < end) http_->Wait(Until(Clock::now(), end));
}

}  // namespace fenceline::internal
