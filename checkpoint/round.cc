#include "checkpoint/round.h"

#include <algorithm>

#include "checkpoint/switch.h"
#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::internal::checkpoint {
namespace {

// What a process sent before it died may arrive this much later.
constexpr Duration kLastWords = std::chrono::milliseconds(200);

std::string Flags(const std::vector<bool>& flags) { return {flags.begin(), flags.end()}; }

std::vector<Part::Block> DecodeBlocks(std::string_view body) {
  std::vector<Part::Block> blocks;
  uint64_t bytes = 0;
  for (Reader reader(body); !reader.complete();) {
    auto& [file, offset, size, print] = blocks.emplace_back();
    reader(file, offset, size, print.digest[0], print.digest[1], print.sample);
    bytes += size;
    if (!reader.ok() || bytes > kMaxComparedBytes) ProtocolError();
  }
  return blocks;
}

std::vector<const Listing*> ListingsOf(const std::vector<std::shared_ptr<Part>>& parts) {
  std::vector<const Listing*> listings;
  listings.reserve(parts.size());
  for (const std::shared_ptr<Part>& part : parts) listings.push_back(&part->listing());
  return listings;
}

// "rank 3", or "ranks 3, 5-7".
std::string RanksIn(const std::vector<bool>& is_in) {
  std::string text;
  for (size_t first = 0, last = 0; first < is_in.size(); first = ++last) {
    if (!is_in[first]) continue;
    while (last + 1 < is_in.size() && is_in[last + 1]) ++last;
    text += fmt::format("{}{}", text.empty() ? "" : ", ", first);
    if (last > first) text += fmt::format("{}{}", last == first + 1 ? ", " : "-", last);
  }
  return (std::ranges::count(is_in, true) == 1 ? "rank " : "ranks ") + text;
}

}  // namespace

Status NoSender(Duration timeout) {
  return Failure(Code::kTimeout, "no sender for {}; start `fenceline send`, or raise the deadline",
                 RoundDuration(timeout));
}

Round::Round(Site& site, std::string name, Catalog::Pin pin, bool is_dry_run)
    : site_(site),
      name_(std::move(name)),
      pin_(std::move(pin)),
      is_dry_run_(is_dry_run),
      senders_(is_dry_run ? 1 : site.options.senders),
      tree_(site.tree.Twin(is_dry_run)),
      partials_(tree_) {}

Round::Members::iterator Round::Drop(Members::iterator member) {
  member->second.part->Close();
  member->second.visitor->Leave();
  bytes_sent_by_dropped_ += member->second.part->progress().bytes_sent;
  std::erase_if(claims_, [&](const auto& claim) { return claim.second.visitor == member->first; });
  ++drops_;
  is_previewed_ = false;
  if (members_.size() == 1) partials_.ReleaseRoots();
  return members_.erase(member);
}

bool Round::DropGone() {
  for (auto next = members_.begin(); next != members_.end() && !is_switching_ && !result_;) {
    const Visitor& visitor = *next->second.visitor;
    next = visitor.is_gone(site_.desk.now()) && !visitor.is_busy ? Drop(next) : std::next(next);
  }
  return !members_.empty();
}

std::shared_ptr<Part> Round::Admit(const std::shared_ptr<Visitor>& visitor,
                                   std::string& waiting_for) {
  const uint32_t rank = site_.options.senders == 1 ? 0 : visitor->hello().rank;
  const auto is_taken = [&] {
    return rank != kNoRank && std::ranges::any_of(members_, [&](const auto& member) {
             return member.second.visitor->hello().rank == rank;
           });
  };
  if (is_taken() || members_.size() == senders_) DropGone();
  if (is_taken() || members_.size() == senders_ || result_) {
    if (is_taken() && !result_ && !is_switching_) rank_given_twice_ = rank;
    waiting_for = senders_ > 1 && is_taken()
                      ? fmt::format("another sender that is rank {} too; give each its own", rank)
                      : "the receiver, which is taking another sender's checkpoint; give each its "
                        "own, or give it more --senders";
    return nullptr;
  }
  const std::string previous = site_.catalog != nullptr ? site_.catalog->newest() : "";
  auto part = std::make_shared<Part>(site_.tree, Part::Options{.rank = rank,
                                                               .extras = site_.options.extras,
                                                               .is_dry_run = is_dry_run_,
                                                               .previous = previous});
  members_[visitor->name()] = {.visitor = visitor, .part = part};
  incomplete_since_ = site_.desk.now();
  return part;
}

bool Round::ClaimPaths(Member& member, const std::vector<Entry>& entries) {
  const uint64_t name = member.visitor->name();
  for (const Entry& entry : entries) {
    if (senders_ == 1 || entry.kind == EntryKind::kFolderEnd) continue;
    const Claim ours{.visitor = name, .is_folder = entry.kind == EntryKind::kFolder};
    const Claim theirs = claims_.try_emplace(DigestOf(entry.path), ours).first->second;
    if (theirs.visitor == name || (theirs.is_folder && ours.is_folder)) continue;
    // The other may be this sender's earlier self, whose death we have yet to notice.
    const auto other = members_.find(theirs.visitor);
    const Visitor& rival = *other->second.visitor;
    if (!member.contested_at) member.contested_at = site_.desk.now();
    if (!rival.is_gone(site_.desk.now())) {
      if (rival.heard_at() < *member.contested_at + kLastWords) return false;
      throw Error(SentTwice(entry.path, rival.hello().rank, member.visitor->hello().rank));
    }
    if (rival.is_busy) return false;
    Drop(other);
    member.contested_at.reset();
    claims_[DigestOf(entry.path)] = ours;
  }
  return true;
}

void Round::List(Member& member) {
  std::vector<Entry> entries = DecodeEntries(member.visitor->body());
  for (const Entry& entry : entries) {
    if (!IsRoot(entry)) continue;
    if (pin_ != nullptr && entry.path != name_) ProtocolError();
    if (pin_ != nullptr && senders_ > 1 && entry.kind < EntryKind::kFolder)
      InvalidArgument("the ranks of a checkpoint need a name in common; give --checkpoint NAME");
    // So that a file which is a checkpoint of its own is swept too, if it is given up.
    if (pin_ != nullptr && entry.kind == EntryKind::kFile) {
      partials_.ClaimRoot(entry.path, false);
      partials_.Note(entry.path, PartialName(entry.path));
    }
    if (entry.kind == EntryKind::kFolder && !is_dry_run_)
      partials_.ClaimRoot(entry.path, Policy{site_.options.extras}.Merges(entry));
  }
  if (!ClaimPaths(member, entries)) return;
  member.contested_at.reset();
  DoAside(member, [entries = std::move(entries)](Part& part) {
    part.List(entries);
    return std::string();
  });
}

void Round::DoAside(Member& member, std::function<std::string(Part&)> work) {
  const auto answer = std::make_shared<std::string>();
  member.visitor->is_busy = true;
  site_.desk.Aside([answer, part = member.part, work = std::move(work)] { *answer = work(*part); },
                   [this, answer, visitor = member.visitor](const Status& status) {
                     visitor->is_busy = false;
                     status.ok() ? visitor->Done(*answer) : Fail(status);
                   });
}

void Round::Do(Member& member) {
  Visitor& visitor = *member.visitor;
  const std::string& body = visitor.body();
  uint32_t entries = 0;
  uint64_t size = 0;
  if (member.staged_at || (member.listed_at && visitor.call() <= Call::kListed)) ProtocolError();
  switch (visitor.call()) {
    case Call::kList: return List(member);
    case Call::kListed:
      if (member.part->listing().is_inside_folder()) break;
      member.listed_at = visitor.heard_at();
      // One sender waits for the preview, so that a refusal comes before any bytes do.
      if (senders_ > 1) visitor.Done();
      return Review();
    case Call::kBatch:
      if (!Decode(body, entries)) break;
      return DoAside(member, [batch = visitor.serial(), entries](Part& part) {
        return std::string(Bytes(part.Begin(batch, entries)).text());
      });
    case Call::kCompare:
      return DoAside(
          member, [blocks = DecodeBlocks(body)](Part& part) { return Flags(part.Reuse(blocks)); });
    case Call::kCommit:
      if (!Decode(body, size)) break;
      return DoAside(member, [size](Part& part) { return Flags(part.Commit(size)); });
    case Call::kSwitch:
      if (is_dry_run_ || !member.listed_at || !member.part->has_committed_all()) break;
      visitor.part_stamp = member.part->stamp();
      if (site_.successes.IsRepeat(name_, visitor.part_stamp, site_.desk.now()))
        return visitor.Done();
      member.staged_at = visitor.heard_at();
      return Review();
    default: break;
  }
  ProtocolError();
}

void Round::OnCall(const Visitor& visitor) {
  const Status status = Caught([&] {
    const auto member = members_.find(visitor.name());
    if (member == members_.end() || result_) ProtocolError();
    Do(member->second);
  });
  if (!status.ok()) Fail(status);
}

bool Round::AllHave(std::optional<TimePoint> Member::* step) {
  if (members_.size() < senders_) return false;
  TimePoint last = TimePoint::min();
  for (const auto& [name, member] : members_) {
    if (!(member.*step)) return false;
    last = std::max(last, *(member.*step));
  }
  // Those that wait then ask again, and so are heard at once.
  const bool prompts = step == &Member::staged_at && std::exchange(prompted_for_, last) != last;
  bool all_are_heard = true;
  for (const auto& [name, member] : members_) {
    if (member.visitor->heard_at() >= last && !member.visitor->is_gone(site_.desk.now())) continue;
    all_are_heard = false;
    if (prompts) member.visitor->PutOff({});
  }
  return all_are_heard;
}

Policy Round::policy() const {
  // A dry run does not know what the other ranks bring.
  Policy policy{.extras = senders_ < site_.options.senders ? Extras::kKeep : site_.options.extras};
  for (const auto& [name, member] : members_) {
    const Hello& hello = member.visitor->hello();
    policy.spared.Add(Exclusions(hello.exclude, hello.is_named != 0));
  }
  return policy;
}

std::vector<std::shared_ptr<Part>> Round::parts() const {
  std::multimap<uint32_t, std::shared_ptr<Part>> by_rank;
  for (const auto& [name, member] : members_)
    by_rank.emplace(member.visitor->hello().rank, member.part);
  std::vector<std::shared_ptr<Part>> parts;
  parts.reserve(by_rank.size());
  for (const auto& [rank, part] : by_rank) parts.push_back(part);
  return parts;
}

void Round::StartPreview() {
  is_previewing_ = true;
  const auto answer = std::make_shared<std::string>();
  const auto preview = [this, answer, parts = parts(), policy = policy()] {
    Tree tree = tree_.Twin(is_dry_run_);
    std::string deletions;
    uint64_t unlisted = 0;
    Preview(tree, policy, ListingsOf(parts), [&](const std::string& path) {
      deletions.size() > kFullCallBytes ? void(++unlisted) : Writer{deletions}(path);
    });
    if (is_dry_run_) *answer = Encode(unlisted) + deletions;
  };
  site_.desk.Aside(preview, [this, answer, drops = drops_](const Status& status) {
    is_previewing_ = false;
    if (drops != drops_ || result_) return Review();
    if (!status.ok()) return Fail(status);
    is_previewed_ = true;
    for (const auto& [name, member] : members_) {
      if (member.visitor->is_asking(Call::kListed)) member.visitor->Done(*answer);
    }
    Review();
  });
}

void Round::StartSwitch() {
  is_switching_ = true;
  ++site_.switches_begun;
  const auto publish = [this, parts = parts(), policy = policy()] {
    Switch(site_.tree, policy).Run(ListingsOf(parts), [&](const Listing& all) {
      if (site_.catalog != nullptr && all.end() > 0) site_.catalog->Add(name_, senders_, all);
    });
    if (site_.catalog == nullptr) return;
    if (site_.options.extras != Extras::kKeep) partials_.Sweep(name_);
    site_.catalog->Prune();
  };
  site_.desk.Aside(publish, [this](const Status& status) {
    is_switching_ = false;
    ++site_.switches_ended;
    End(status);
  });
}

void Round::End(const Status& result) {
  result_ = result;
  claims_.clear();
  // Another receiver may have them as soon as a sender has heard.
  if (result.ok()) partials_.ReleaseRoots();
  if (result.ok() && senders_ > 1) {
    Successes::Senders senders;
    for (const auto& [name, member] : members_) senders.push_back(member.visitor);
    site_.successes.Add(name_, std::move(senders));
  }
  for (const auto& [name, member] : members_)
    result.ok() ? member.visitor->Done() : member.visitor->Fail(result);
}

void Round::Fail(const Status& failure) {
  if (!result_ && !is_switching_) End(failure);
}

std::string Round::Missing(bool or_unfinished) const {
  std::vector<bool> is_missing(senders_, true);
  size_t missing = senders_;
  bool are_ranked = true;
  for (const auto& [name, member] : members_) {
    const uint32_t rank = member.visitor->hello().rank;
    are_ranked = are_ranked && rank < senders_;
    if (member.visitor->is_gone(site_.desk.now()) || (or_unfinished && !member.staged_at)) continue;
    --missing;
    if (rank < senders_) is_missing[rank] = false;
  }
  if (missing == 0 || senders_ == 1) return {};
  if (are_ranked) return RanksIn(is_missing);
  return fmt::format("{} of {} senders{}", missing, senders_,
                     or_unfinished ? "" : " (give each its rank, to have them named)");
}

void Round::CheckAbsence() {
  const TimePoint now = site_.desk.now();
  size_t present = 0;
  std::optional<Duration> exceeded;
  for (const auto& [name, member] : members_) {
    if (member.visitor->is_gone(now)) continue;
    ++present;
    const Duration limit = member.visitor->hello().rank_timeout;
    if (member.staged_at && now - std::max(*member.staged_at, incomplete_since_) > limit)
      exceeded = limit;
  }
  if (present == senders_) {
    incomplete_since_ = now;
    return;
  }
  if (now - incomplete_since_ > site_.options.timeout) exceeded = site_.options.timeout;
  if (!exceeded) return;
  if (senders_ == 1) return Fail(NoSender(*exceeded));
  Fail(Failure(
      Code::kTimeout,
      "waited {} for {}{}; what has arrived is kept, so send all again, or raise the deadline{}",
      RoundDuration(*exceeded), Missing(false), name_.empty() ? "" : " of " + Quoted(name_),
      Hint()));
}

std::string Round::Hint() const {
  if (rank_given_twice_) return fmt::format(". Two senders gave rank {}", *rank_given_twice_);
  const bool is_named = members_.begin()->second.visitor->hello().is_named != 0;
  return pin_ == nullptr || is_named
             ? ""
             : ". Ranks that send different folders need one --checkpoint NAME";
}

void Round::Review() {
  for (auto next = members_.begin(); next != members_.end() && !is_switching_ && !result_;) {
    const Visitor& visitor = *next->second.visitor;
    const bool is_over = visitor.has_left() || (is_dry_run_ && visitor.is_silent(site_.desk.now()));
    if (!is_over && next->second.contested_at) OnCall(visitor);
    next = is_over && !visitor.is_busy ? Drop(next) : std::next(next);
  }
  if (result_ || members_.empty() || site_.is_closing) return;
  if (!is_switching_ && !is_previewing_) {
    if (AllHave(&Member::staged_at)) {
      StartSwitch();
    } else if (!is_previewed_ && AllHave(&Member::listed_at)) {
      StartPreview();
    } else {
      CheckAbsence();
    }
  }
  std::optional<std::string> missing;
  for (const auto& [name, member] : members_) {
    if (!member.visitor->is_restless(site_.desk.now())) continue;
    if (!missing && member.staged_at) missing = is_switching_ ? "" : Missing(true);
    member.visitor->PutOff(member.staged_at ? *missing : "");
  }
}

bool Round::is_over() const {
  const auto is_busy = [](const auto& member) { return member.second.visitor->is_busy; };
  return (result_ || members_.empty()) && !is_previewing_ && !is_switching_ &&
         std::ranges::none_of(members_, is_busy);
}

std::vector<Hello> Round::hellos() const {
  std::vector<Hello> all;
  all.reserve(members_.size());
  for (const auto& [name, member] : members_) all.push_back(member.visitor->hello());
  return all;
}

void Round::Close() {
  for (const auto& [name, member] : members_) member.part->Close();
}

api::Progress Round::progress() const {
  api::Progress sum{.bytes_sent = bytes_sent_by_dropped_,
                    .name = name_,
                    .waiting_for = result_ || is_switching_ ? "" : Missing(true)};
  for (const auto& [name, member] : members_) {
    const api::Progress part = member.part->progress();
    sum.files += part.files;
    sum.bytes += part.bytes;
    sum.total_bytes += part.total_bytes;
    sum.bytes_sent += part.bytes_sent;
  }
  return sum;
}

}  // namespace fenceline::internal::checkpoint
