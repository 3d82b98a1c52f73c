#include "checkpoint/fetch_desk.h"

#include <algorithm>

namespace fenceline::internal::checkpoint {
namespace {

std::string EncodeCatalog(const std::vector<api::Stored>& all) {
  std::string encoded;
  for (const api::Stored& each : std::span(all).last(std::min(all.size(), kMaxListed))) {
    Writer{encoded}(each.name, each.senders, each.files, each.bytes,
                    Duration(each.time.time_since_epoch()).count());
  }
  return encoded;
}

}  // namespace

void FetchDesk::DoAside(Fetch& fetch, std::function<std::string()> work) {
  const auto answer = std::make_shared<std::string>();
  fetch.visitor->is_busy = true;
  site_.desk.Aside([answer, work = std::move(work)] { *answer = work(); },
                   [answer, visitor = fetch.visitor](const Status& status) {
                     visitor->is_busy = false;
                     status.ok() ? visitor->Done(*answer) : visitor->Fail(status);
                   });
}

// A switch sets markers and moves files, so what fails beside one is tried again after it.
void FetchDesk::Open(Fetch& fetch) {
  const auto opened = std::make_shared<std::shared_ptr<Served>>();
  fetch.visitor->is_busy = true;
  const auto open = [this, opened, hello = fetch.visitor->hello(), paths = fetch.visitor->body()] {
    *opened = std::make_shared<Served>(site_.tree, *site_.catalog, hello, paths);
  };
  site_.desk.Aside(open,
                   [this, opened, &fetch, ended = site_.switches_ended](const Status& status) {
                     fetch.visitor->is_busy = false;
                     fetch.served = *opened;
                     if (status.ok()) return fetch.visitor->Done(fetch.served->Describe());
                     if (ended == site_.switches_begun) fetch.visitor->Fail(status);
                   });
}

void FetchDesk::OnCall(const Visitor& visitor) {
  Fetch& fetch = fetches_.at(visitor.name());
  const std::shared_ptr<Served>& served = fetch.served;
  if (visitor.call() == Call::kOpen && served == nullptr) return Open(fetch);
  DoAside(fetch, [this, served, call = visitor.call(), body = visitor.body()] {
    if (call == Call::kCatalog) return EncodeCatalog(site_.catalog->List());
    if (served == nullptr || (call != Call::kEntries && call != Call::kVerify)) ProtocolError();
    if (call == Call::kEntries) return served->Entries(body != Encode(uint8_t{0}));
    served->Verify();
    return std::string();
  });
}

void FetchDesk::Read(const Visitor& visitor, rpc::Request request, std::string_view blocks) {
  const auto fetch = fetches_.find(visitor.name());
  if (fetch == fetches_.end() || fetch->second.served == nullptr)
    return Answer(request, Verdict::kStartOver);
  auto read = [served = fetch->second.served, request = std::move(request), blocks]() mutable {
    const Status status = Caught([&] {
      if (static_cast<Call>(request.method()) == Call::kDigests)
        return Answer(request, Verdict::kDone, served->Digests(blocks));
      const std::span<std::byte> response = request.buffer();
      if (response.empty()) ProtocolError();
      Store(response.data(), Verdict::kDone);
      const size_t bytes = served->Read(blocks, response.subspan(sizeof(Verdict)));
      static_cast<void>(request.Reply(response.first(sizeof(Verdict) + bytes)));
    });
    if (!status.ok()) Answer(request, status);
  };
  site_.desk.Aside(std::move(read), [](const Status& /*status*/) {});
}

void FetchDesk::Review() {
  const TimePoint now = site_.desk.now();
  std::erase_if(fetches_, [&](const auto& entry) {
    Visitor& visitor = *entry.second.visitor;
    // One that was cut off gets the time that it would wait for us.
    if (visitor.is_gone(now) &&
        now - visitor.heard_at() >
            std::min<Duration>(visitor.hello().timeout, site_.options.timeout))
      visitor.Leave();
    return visitor.has_left() && !visitor.is_busy;
  });
  if (site_.catalog->TakeDuePruning())
    site_.desk.Aside([this] { site_.catalog->Prune(); }, [](const Status& /*status*/) {});
  for (auto& [name, fetch] : fetches_) {
    Visitor& visitor = *fetch.visitor;
    if (visitor.is_asking(Call::kOpen) && !visitor.is_busy && !site_.is_switching()) Open(fetch);
    if (visitor.is_restless(now)) visitor.PutOff({});
  }
}

}  // namespace fenceline::internal::checkpoint
