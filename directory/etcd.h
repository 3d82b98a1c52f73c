// The few calls of etcd's v3 gateway that the directory needs. All but Interrupt() is for one
// thread at a time. Failures are thrown as Error, and the next call then goes to the next endpoint.
#pragma once

#include <fenceline/directory.h>

#include <map>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

#include "directory/http.h"

namespace fenceline::internal {

class Etcd {
 public:
  struct Entry {
    std::string value;
    int64_t revision = 0;  // Of its last change. A key that is not there has zero.
    int64_t lease = 0;
  };
  // The keys under a prefix, without it, as they were at one revision.
  struct View {
    Entry Find(const std::string& key) const;

    std::map<std::string, Entry> entries;
    int64_t revision = 0;
  };
  struct Part {
    std::string_view key;
    bool is_folder = false;  // Then it ends in '/', and stands for the keys under it,
    int newest = 0;          // or for so many of them that changed last.
  };
  struct Sample {
    View view;
    int64_t in_last_part = 0;  // Keys, with those that `newest` left out.
  };
  struct Change {
    std::string key;
    std::optional<std::string> value = {};  // None deletes it.
    int64_t lease = 0;
  };

  static constexpr Duration kUsualPatience = std::chrono::seconds(3);

  Etcd(EtcdOptions options, std::string prefix);

  int64_t GrantLease(std::chrono::seconds life);
  // False if it has expired.
  bool RenewLease(int64_t lease);

  View List();
  // Following such a view adds the other keys as they change.
  Sample ListSome(const std::vector<Part>& parts);
  // Makes all the changes at once, if each key of `unchanged` still has that revision.
  bool Commit(const std::map<std::string, int64_t>& unchanged, const std::vector<Change>& changes);

  // Waits up to `timeout` for changes after the view's revision, and applies them, whole revisions
  // at a time. If etcd has compacted those away, it lists again. Returns whether there was news.
  bool Follow(View& view, Duration timeout);

  void Rest(Duration time);
  // While it is set, calls fail at once.
  void Interrupt(bool interrupted = true) { http_->Interrupt(interrupted); }
  bool interrupted() const { return http_->interrupted(); }
  // No later call takes beyond it.
  void set_deadline(TimePoint deadline) { deadline_ = deadline; }
  TimePoint deadline() const { return deadline_; }
  // How long a call waits for its endpoint, from 1 ms. Whenever all of them have been too slow for
  // it, it doubles, up to the usual.
  void set_patience(Duration patience) {
    patience_ = patience;
    slow_calls_ = 0;
  }

 private:
  nlohmann::json Call(const std::string& path, const nlohmann::json& request);
  std::unique_ptr<Http::Exchange> Ask(const std::string& path, const nlohmann::json& request);
  nlohmann::json Read(const Http::Exchange& exchange, std::string_view text);
  nlohmann::json Range(std::string_view folder = {}) const;
  void Apply(const nlohmann::json& pair, bool deleted, View& view) const;
  [[noreturn]] void Fail(const Status& status);

  const EtcdOptions options_;
  const std::string prefix_;
  const std::unique_ptr<Http> http_;
  size_t endpoint_ = 0;
  std::string token_;
  TimePoint deadline_ = kNever;
  Duration patience_ = kUsualPatience;
  size_t slow_calls_ = 0;
  std::unique_ptr<Http::Exchange> watch_;
};

}  // namespace fenceline::internal
