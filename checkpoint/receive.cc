// What stands behind a Receiver. The loop takes calls and streams, I/O threads write, and the
// task's own thread is the desk.
#include <algorithm>
#include <list>

#include "checkpoint/failures.h"
#include "checkpoint/fetch_desk.h"
#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline {
namespace internal::checkpoint {
namespace {

using namespace std::chrono_literals;

constexpr Duration kReviewInterval = 25ms;
// A receiver that has failed stays this long for the ranks that have yet to come and hear of it.
constexpr Duration kLongestFarewell = 3s;
// So long may a sender be cut off, and still hear how its checkpoint has ended.
constexpr Duration kLongestMemory = 10min;
constexpr size_t kMaxVisitors = size_t{4} * api::kMaxSenders;

api::ReceiveOptions Checked(api::ReceiveOptions options) {
  RequirePositive("timeout", options.timeout);
  if (options.senders == 0 || options.senders > api::kMaxSenders)
    InvalidArgument(fmt::format("give 1 to {} senders", api::kMaxSenders));
  if (options.keep > 0 && !options.keep_listening)
    InvalidArgument("only a receiver that keeps listening can keep the newest few; ask for both");
  if (options.keep > 0 && options.extras == Extras::kKeep) {
    InvalidArgument(
        "a checkpoint that is merged is never known to be whole, so none could be deleted for it; "
        "give the number of its senders in place of merging");
  }
  return options;
}

class Receiving final : public Task {
 public:
  Receiving(Engine& engine, const std::string& folder, api::ReceiveOptions options)
      : Task(engine, options.on_done),
        options_(Checked(std::move(options))),
        tree_(folder),
        partials_(std::in_place, tree_) {
    if (options_.keep_listening) {
      site_.catalog = &catalog_.emplace(tree_, options_.keep, [this](auto& text) { Warn(text); });
      fetches_.emplace(site_);
    }
    // Few chunks stay in the processor's cache, and large ones need few wake-ups. Two threads would
    // only contend for one sender's file.
    streams_ = stream::Receiver::Start(engine,
                                       {.service = kCheckpointData,
                                        .chunks = 4,
                                        .max_pool_bytes = kMaxVisitors * (size_t{8} << 20),
                                        .io_threads = std::min(options_.senders, 16U)},
                                       [this](stream::Incoming incoming) { OnStream(incoming); })
                   .value();
    server_ = rpc::Server::Start(engine,
                                 {.service = kCheckpointService,
                                  .max_request_bytes = kCallBytes,
                                  .max_response_bytes = kReadResponseBytes,
                                  .max_slot_memory_bytes = kMaxVisitors * (size_t{16} << 20)},
                                 [this](rpc::Request request) {
                                   desk_.Post([this, request = std::move(request)]() mutable {
                                     OnRequest(std::move(request));
                                   });
                                 })
                  .value();
  }

 private:
  struct Guest {
    std::shared_ptr<Visitor> visitor;
    Round* round = nullptr;  // Until that is over.
  };

  Status Run() override {
    const Status stopped = Caught([&] {
      for (TimePoint review_at; !IsFinished();) {
        if (stop_token().stop_requested() && !OwesSuccess()) CheckNotStopped();
        desk_.Work(guests_.empty() ? 4 * kReviewInterval : kReviewInterval);
        if (desk_.now() < review_at && !result_ && !needs_review_) continue;
        review_at = desk_.now() + kReviewInterval;
        Review();
      }
    });
    // Those that wait ask again, and so find our successor.
    site_.is_closing = true;
    for (const auto& [name, guest] : guests_) guest.visitor->PutOff({});
    while (!desk_.is_idle()) desk_.Work(kReviewInterval);
    for (Round& round : rounds_) round.Close();
    EndRounds();
    server_ = {};
    streams_ = {};
    desk_.Work({});
    guests_.clear();
    rounds_.clear();
    fetches_.reset();
    partials_.reset();
    return result_.value_or(stopped);
  }

  // A switch that has begun is finished, and its senders hear of it.
  bool OwesSuccess() const {
    return site_.is_switching() || std::ranges::any_of(guests_, [&](const auto& each) {
             const Visitor& visitor = *each.second.visitor;
             return visitor.call() == Call::kSwitch && !visitor.is_asking(Call::kSwitch) &&
                    visitor.failure().ok() && !visitor.is_gone(desk_.now());
           });
  }

  bool IsFinished() const {
    if (!result_) return false;
    const bool has_told_all = result_->ok() || hellos_ == 0 || hellos_ >= options_.senders;
    const auto is_gone = [&](const auto& each) {
      return each.second.visitor->is_gone(desk_.now());
    };
    // One that has succeeded must hear of it, however long that takes.
    if (result_->ok()) return std::ranges::all_of(guests_, is_gone);
    return (has_told_all && std::ranges::all_of(guests_, is_gone)) ||
           desk_.now() - ended_at_ > kLongestFarewell;
  }

  void NotePeers() {
    const TimePoint time = desk_.now();
    const std::set<uint64_t> connected = ConnectedPeers();
    for (const auto& [name, guest] : guests_) guest.visitor->NotePeers(connected, time);
  }

  void Review() {
    needs_review_ = false;
    NotePeers();
    for (Round& round : rounds_) round.Review();
    EndRounds();
    if (fetches_) fetches_->Review();
    std::erase_if(guests_, [&](const auto& entry) {
      const Visitor& visitor = *entry.second.visitor;
      const bool is_done = entry.second.round == nullptr && visitor.hello().role != Role::kFetcher;
      const bool is_forgotten =
          visitor.has_left() || (is_done && desk_.now() - visitor.heard_at() > kLongestMemory);
      if (is_forgotten) SetPart(entry.first, nullptr);
      return is_forgotten;
    });
    ShowProgress();
    if (options_.keep_listening || result_) return;
    if (!rounds_.empty()) idle_since_ = desk_.now();
    if (desk_.now() - idle_since_ > options_.timeout) Finish(NoSender(options_.timeout));
  }

  void ShowProgress() {
    std::optional<api::Progress> sum;
    for (const Round& round : rounds_) {
      if (round.is_dry_run()) continue;
      api::Progress one = round.progress();
      if (sum) {
        one.files += sum->files;
        one.bytes += sum->bytes;
        one.total_bytes += sum->total_bytes;
        one.bytes_sent += sum->bytes_sent;
      }
      sum = std::move(one);
    }
    if (sum) Update([&](api::Progress& progress) { progress = *sum; });
  }

  void EndRounds() {
    rounds_.remove_if([&](Round& round) {
      if (!round.is_over()) return false;
      round.Close();
      for (auto& [name, guest] : guests_) {
        if (guest.round != &round) continue;
        guest.round = nullptr;
        SetPart(name, nullptr);
      }
      if (!round.result() || round.is_dry_run()) return true;
      const api::Progress last = round.progress();
      Update([&](api::Progress& progress) { progress = last; });
      options_.keep_listening
          ? failures_.Add(round.name(), *round.result(), round.hellos(), desk_.now())
          : Finish(*round.result());
      if (!options_.on_checkpoint) return true;
      const Status called = Caught([&] { options_.on_checkpoint(*round.result(), last); });
      if (!called.ok()) Warn("on_checkpoint threw: " + called.message());
      return true;
    });
  }

  void Finish(const Status& result) {
    result_ = result;
    ended_at_ = desk_.now();
  }

  void OnRequest(rpc::Request request) {
    const auto call = static_cast<Call>(request.method());
    const std::string_view text = request.data().text();
    uint64_t name = 0;
    uint64_t serial = 0;
    Reader{text}(name, serial);
    const std::string_view body = text.substr(std::min(text.size(), sizeof name + sizeof serial));
    if (site_.is_closing) return Answer(request, Verdict::kBusy, "the receiver, which is ending");
    const auto found = guests_.find(name);
    const bool is_known = found != guests_.end() && !found->second.visitor->has_left();
    if (call == Call::kHello && !is_known) return OnHello(request, name, body);
    if (!is_known) return Answer(request, Verdict::kStartOver);
    Guest& guest = found->second;
    Visitor& visitor = *guest.visitor;
    visitor.Hear(desk_.now());
    if (call == Call::kLeave) {
      OnLeave(guest, body);
      return Answer(request, Verdict::kDone);
    }
    if (!visitor.failure().ok()) return Answer(request, visitor.failure());
    if (call == Call::kHello) return Answer(request, Verdict::kDone, Encode(kCheckpointVersion));
    const bool fetches = visitor.hello().role == Role::kFetcher;
    if (call == Call::kAlive) return Answer(request, Verdict::kDone);
    if (call > Call::kAlive && fetches) return fetches_->Read(visitor, std::move(request), body);
    const bool is_new = visitor.Take(std::move(request), serial, body, desk_.now());
    if (is_new && fetches) return fetches_->OnCall(visitor);
    if (is_new && guest.round == nullptr) return visitor.Fail(Caught(ProtocolError));
    if (is_new) guest.round->OnCall(visitor);
    // That may be the last who had to be heard.
    needs_review_ = needs_review_ || call == Call::kSwitch;
  }

  void OnLeave(Guest& guest, std::string_view body) {
    Leaving how{};
    std::string_view reason;
    Reader{body}(how, reason);
    guest.visitor->Leave();
    needs_review_ = true;
    guest.visitor->knows_of_success = how == Leaving::kHasSucceeded;
    if (how != Leaving::kAborts || guest.round == nullptr) return;
    const uint32_t rank = guest.visitor->hello().rank;
    guest.round->Fail(Failure(Code::kHandlerFailed, "{}: {}",
                              rank == kNoRank ? "the sender" : fmt::format("rank {}", rank),
                              Printable(reason, 4 * kMaxPathBytes)));
  }

  void OnHello(rpc::Request& request, uint64_t name, std::string_view body) {
    // A sender of another version understands no verdict of ours.
    if (const Status same = Caught([&] { CheckVersion(body, "sender"); }); !same.ok()) {
      Warn(same.message());
      static_cast<void>(request.Fail(same.message()));
      return;
    }
    std::string waiting_for;
    const Status status = Caught([&] {
      Review();
      Admit(std::make_shared<Visitor>(name, DecodeHello(body), desk_.now()), waiting_for);
    });
    if (!status.ok()) return Answer(request, status);
    if (!waiting_for.empty()) return Answer(request, Verdict::kBusy, waiting_for);
    Answer(request, Verdict::kDone, Encode(kCheckpointVersion));
  }

  void CheckSender(const Hello& hello) const {
    if (hello.rank != kNoRank && hello.rank >= options_.senders) {
      InvalidArgument(fmt::format("it takes {} sender{}, so there is no rank {}; give it more",
                                  options_.senders, options_.senders == 1 ? "" : "s", hello.rank));
    }
    if (options_.keep_listening && hello.name.empty()) {
      InvalidArgument(
          "it keeps each checkpoint under its name; give one, as with --checkpoint NAME, or send "
          "one folder");
    }
    static_cast<void>(Exclusions(hello.exclude, false));
  }

  void Admit(const std::shared_ptr<Visitor>& visitor, std::string& waiting_for) {
    const Hello& hello = visitor->hello();
    if (guests_.size() >= kMaxVisitors) {
      waiting_for =
          fmt::format("a place among the {} peers that the receiver serves", kMaxVisitors);
      return;
    }
    if (hello.role == Role::kFetcher) {
      if (!fetches_) {
        throw Error({Code::kRefused,
                     "it takes one checkpoint and serves none; start it with --keep-listening"});
      }
      guests_[visitor->name()] = {.visitor = visitor};
      return fetches_->Admit(visitor);
    }
    CheckSender(hello);
    if (result_ && !result_->ok()) {
      ++hellos_;
      throw Error(*result_);
    }
    if (hello.role == Role::kSender) Must(failures_.Tell(hello.name, hello, desk_.now()));
    Round* round = result_ ? nullptr : RoundFor(hello);
    if (round == nullptr) {
      waiting_for = "the receiver, which is taking another sender's checkpoint; give each its own";
      return;
    }
    const std::shared_ptr<Part> part = round->Admit(visitor, waiting_for);
    if (part == nullptr) return;
    if (!round->is_dry_run()) ++hellos_;
    guests_[visitor->name()] = {.visitor = visitor, .round = round};
    SetPart(visitor->name(), part);
  }

  // Null if it has to wait.
  Round* RoundFor(const Hello& hello) {
    const std::string name = options_.keep_listening || hello.is_named != 0 ? hello.name : "";
    if (hello.role == Role::kDryRun) return &rounds_.emplace_back(site_, name, nullptr, true);
    for (Round& round : rounds_) {
      if (round.is_dry_run()) continue;
      if (round.name() == name) return &round;
      if (!options_.keep_listening && (round.DropGone() || !round.is_over())) return nullptr;
    }
    const Catalog::Pin pin = catalog_ ? catalog_->TryPin(name) : nullptr;
    return catalog_ && pin == nullptr ? nullptr : &rounds_.emplace_back(site_, name, pin, false);
  }

  void SetPart(uint64_t visitor, const std::shared_ptr<Part>& part) {
    const std::scoped_lock lock(parts_mutex_);
    part != nullptr ? void(parts_[visitor] = part) : void(parts_.erase(visitor));
  }

  // A stream of any batch but the present one is stale, as when we have restarted under its sender.
  void OnStream(stream::Incoming& incoming) {
    uint64_t name = 0;
    uint64_t batch = 0;
    Decode(incoming.name(), name, batch);
    std::unique_lock lock(parts_mutex_);
    const std::weak_ptr<Part> weak = parts_.contains(name) ? parts_[name] : std::weak_ptr<Part>();
    lock.unlock();
    const auto write = [this, weak, name, batch](uint64_t offset, Bytes bytes) {
      const std::shared_ptr<Part> part = weak.lock();
      bool is_written = false;
      const Status status = Caught([&] { is_written = part && part->Write(batch, offset, bytes); });
      if (!status.ok()) desk_.Post([this, name, status] { OnWriteFailed(name, status); });
      return is_written ? Status() : Status(Code::kStale, "the receiver has given that batch up");
    };
    // It fails only if the stream has, which its sender knows.
    static_cast<void>(incoming.Consume({.write = write}));
  }

  void OnWriteFailed(uint64_t name, const Status& failure) {
    const auto guest = guests_.find(name);
    if (guest != guests_.end() && guest->second.round != nullptr)
      guest->second.round->Fail(failure);
  }

  const api::ReceiveOptions options_;
  const Tree tree_;
  // It keeps the partial folder there between checkpoints.
  std::optional<Partials> partials_;
  std::optional<Catalog> catalog_;
  Desk desk_;
  Site site_{desk_, tree_, options_};
  std::optional<FetchDesk> fetches_;
  std::list<Round> rounds_;
  Failures failures_{options_.senders, options_.timeout};
  std::map<uint64_t, Guest> guests_;
  bool needs_review_ = false;

  // If it takes only one checkpoint.
  TimePoint idle_since_ = desk_.now();
  uint32_t hellos_ = 0;
  std::optional<Status> result_;
  TimePoint ended_at_;

  std::mutex parts_mutex_;
  std::map<uint64_t, std::weak_ptr<Part>> parts_;  // For the streams, by their senders.
  stream::Receiver streams_;
  rpc::Server server_;
};

}  // namespace
}  // namespace internal::checkpoint

Result<checkpoint::Receiver> checkpoint::Receiver::Start(Engine& engine, const std::string& folder,
                                                         ReceiveOptions options) {
  using internal::checkpoint::Receiving;
  return Receiving::Launch<Receiver, Receiving>(engine, folder, std::move(options));
}

}  // namespace fenceline
