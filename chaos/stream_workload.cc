// Checkpoint streaming under chaos: its steps, and its workload.
//
// Every other node streams to node 1, which hands every second stream to a reader and the rest to a
// sink. It checks that only the right bytes are handed over, each once; that a stream which is said
// to have succeeded is whole at the receiver; and that each close, and each sink, ends exactly
// once. Writers and sinks keep each chunk for a while, and the oracle forbids it meanwhile.
#include <fenceline/stream.h>

#include <algorithm>

#include "chaos/harness.h"
#include "transport/base/errors.h"
#include "transport/base/pattern.h"

namespace fenceline::internal {
namespace {

constexpr auto kCloseBy = std::to_array<std::string_view>({"close", "abort", "source"});
constexpr size_t kLongestStream = size_t{64} << 10;
enum StreamStep : uint8_t { kWriteStep, kCloseStep, kDrainStep };

struct StreamState {
  uint32_t number = 0;
  Node* from = nullptr;
  stream::Writer writer;
  std::vector<std::byte> bytes;
  size_t size = 0;
  // A part that was skipped, to be written after what follows it.
  size_t hole = 0;
  size_t hole_end = 0;
  bool closing = false;
  int results = 0;
  bool succeeded = false;
  bool arrived_whole = false;
  bool arrived_in_part = false;
  bool not_started = false;
};

// What one receiving process has had of one stream.
struct Arrival {
  StreamState* stream = nullptr;
  std::optional<stream::Reader> reader;
  std::vector<bool> has = std::vector<bool>(kLongestStream);
  size_t bytes = 0;
  int finishes = 0;
};

class StreamWorkload final : public Workload {
 public:
  StreamWorkload(Harness& harness, const Line& setup)
      : harness_(harness), setup_(setup), sources_(harness.nodes().size()) {}

  void OnStart(Node& node) override {
    if (node.number != 1) return;
    receiver_ = stream::Receiver::Start(node.engine,
                                        {.chunks = setup_.Get("room"),
                                         .io_threads = 0,
                                         .timeout = harness_.Scaled(kScenarioPeerTimeout * 2)},
                                        [this](stream::Incoming incoming) { OnStream(incoming); })
                    .value();
  }

  void OnStop(Node& node) override { Disconnect(node); }

  void Disconnect(Node& node) override {
    sources_[node.number - 1].reset();
    for (StreamState& stream : streams_) {
      if (stream.from != &node) continue;
      if (stream.closing && stream.results != 1) Violate(stream, "was not answered exactly once");
      stream.from = nullptr;
    }
    if (node.number != 1) return;
    receiver_ = {};
    for (Arrival& arrival : arrivals_) {
      if (std::exchange(arrival.reader, std::nullopt)) ++arrival.finishes;
      if (arrival.finishes != 1) Violate(*arrival.stream, "did not finish its sink exactly once");
    }
  }

  void Apply(Node& node, const Line& step) override {
    if (step.Is("drain")) {
      if (node.number == 1) Drain();
      return;
    }
    StreamState* stream = Current(node, step.Is("write"));
    if (stream == nullptr) return;
    harness_.Note(node.number, Trace::Sort::kStep, 0, {stream->number},
                  [&] { return fmt::format("stream {}: {}", stream->number, step.ToString()); });
    if (step.Is("write")) {
      Write(*stream, step.Get("size"), step.Word("ahead") == "yes");
    } else if (step.Word("by") == "source") {
      sources_[node.number - 1].reset();
      stream->from = nullptr;
    } else if (step.Word("by") == "abort") {
      stream->writer = {};
      stream->from = nullptr;
    } else {
      Close(*stream);
    }
  }

  bool FinishWork(Duration limit) override {
    const TimePoint give_up = Later(harness_.driver().now(), limit);
    const auto is_open = [](const StreamState& stream) {
      return stream.from != nullptr && stream.results == 0;
    };
    while (std::ranges::any_of(streams_, is_open) && !harness_.failed()) {
      if (harness_.driver().now() > give_up) return false;
      for (StreamState& stream : streams_) {
        if (is_open(stream)) Close(stream);
        // With no receiver there may never be room for the part that it skipped.
        if (!stream.closing && !harness_.nodes().front().alive) stream.from = nullptr;
      }
      if (harness_.nodes().front().alive) Drain();
      harness_.cluster().RunFor(harness_.Scaled(kScenarioPeerTimeout / 100));
    }
    return true;
  }

  bool UseEverything(Duration limit) override {
    return !harness_.nodes().front().alive || FillEveryChunk(limit);
  }

  void CheckAtEnd() override {
    for (const StreamState& stream : streams_) {
      if (stream.not_started && (stream.arrived_in_part || stream.arrived_whole))
        Violate(stream, "was said not to have started, and had");
    }
  }

 private:
  void Violate(const StreamState& stream, std::string_view what) {
    harness_.Violate(fmt::format("stream {} {}", stream.number, what));
  }

  // The stream that the node is writing. Registration may fail, by an injected fault.
  StreamState* Current(Node& node, bool make) {
    const auto found = std::ranges::find_if(streams_, [&](const StreamState& stream) {
      return stream.from == &node && !stream.closing;
    });
    if (found != streams_.end() || !make) return found != streams_.end() ? &*found : nullptr;
    std::optional<stream::Source>& source = sources_[node.number - 1];
    if (!source) {
      Result<stream::Source> made =
          stream::Source::Connect(node.engine, harness_.nodes().front().address,
                                  {.chunks = setup_.Get("chunks"),
                                   .chunk_bytes = setup_.Get("chunk-size"),
                                   .lanes = static_cast<uint32_t>(setup_.Get("lanes")),
                                   .timeout = harness_.Scaled(kScenarioPeerTimeout * 2)});
      if (!made.ok()) return nullptr;
      source = std::move(*made);
    }
    StreamState& stream = streams_.emplace_back();
    stream.number = static_cast<uint32_t>(streams_.size());
    stream.from = &node;
    stream.writer = source->Open(std::to_string(stream.number)).value();
    return &stream;
  }

  // The chunk is the application's until its callback returns. The network goes on meanwhile, so
  // whatever an old lane still has under way gets its chance. That stays shut out afterwards too.
  void Hold(Engine& engine, Bytes chunk) {
    const Duration time = setup_.Time("hold");
    if (!harness_.driver().simulated()) return;
    harness_.driver().oracle().ForbidToEarlierWork(chunk, harness_.driver().now());
    if (time == Duration::zero()) return;
    harness_.driver().oracle().Forbid(chunk);
    engine.RunFor(time);
    harness_.driver().oracle().Allow(chunk);
  }

  // Returns how many it took, which is all if the stream has failed.
  size_t Put(StreamState& stream, size_t offset, size_t bytes) {
    if (stream.bytes.size() < offset + bytes) {
      stream.bytes.resize(offset + bytes);
      FillPattern(stream.bytes, stream.number);
    }
    const auto fill = [&](uint64_t at, std::span<std::byte> part) {
      CopyBytes(Bytes(stream.bytes).subspan(at, part.size()), part.data());
      Hold(stream.from->engine, part);
      return Status();
    };
    const Result<uint64_t> taken = stream.writer.TryWriteAt(offset, bytes, fill);
    return taken.ok() ? *taken : bytes;
  }

  void Write(StreamState& stream, size_t bytes, bool ahead) {
    if (stream.size + 2 * bytes > kLongestStream) return;
    if (stream.hole < stream.hole_end && !ahead) {
      stream.hole += Put(stream, stream.hole, stream.hole_end - stream.hole);
      return;
    }
    if (ahead && stream.hole == stream.hole_end) {
      stream.hole = stream.size;
      stream.hole_end = stream.size += bytes;
    }
    stream.size += Put(stream, stream.size, bytes);
  }

  void Close(StreamState& stream) {
    if (stream.closing) return;
    stream.hole += Put(stream, stream.hole, stream.hole_end - stream.hole);
    if (stream.hole < stream.hole_end) return;
    stream.closing = true;
    const auto on_closed = [this, &stream, node = stream.from->number](const Status& status) {
      harness_.Note(node, Trace::Sort::kWork, 0,
                    {stream.number, static_cast<uint64_t>(status.code())}, [&] {
                      return fmt::format("stream {} {}{}", stream.number,
                                         status.ok() ? "succeeds" : "fails: ", status.message());
                    });
      ++stream.results;
      stream.succeeded = status.ok();
      stream.not_started = status.outcome() == Status::Outcome::kNotStarted;
      if (status.ok() && !stream.arrived_whole) Violate(stream, "succeeded, and had not arrived");
    };
    if (const Status status = stream.writer.Close(on_closed); !status.ok()) on_closed(status);
  }

  void OnStream(stream::Incoming& incoming) {
    Arrival arrival{.stream = &streams_.at(std::stoul(incoming.name()) - 1), .reader = {}};
    if (arrival.stream->number % 2 == 0) {
      Result<stream::Reader> reader = incoming.Read();
      if (reader.ok()) arrivals_.emplace_back(std::move(arrival)).reader = std::move(*reader);
      return;
    }
    Arrival& kept = arrivals_.emplace_back(std::move(arrival));
    const auto write = [this, &kept](uint64_t offset, Bytes bytes) {
      Hold(harness_.nodes().front().engine, bytes);
      return OnBytes(kept, offset, bytes), Status();
    };
    const auto finish = [this, &kept](const Result<uint64_t>& size) {
      return OnFinish(kept, size), Status();
    };
    if (!incoming.Consume({.write = write, .finish = finish}).ok()) kept.finishes = 1;
  }

  void OnBytes(Arrival& arrival, uint64_t offset, Bytes bytes) {
    const StreamState& stream = *arrival.stream;
    harness_.Note(1, Trace::Sort::kWork, 0, {stream.number, offset, bytes.size()}, [&] {
      return fmt::format("has {} bytes at {} of stream {}", bytes.size(), offset, stream.number);
    });
    if (offset + bytes.size() > stream.bytes.size() ||
        bytes.text() != Bytes(stream.bytes).text().substr(offset, bytes.size())) {
      Violate(stream, "was handed over with the wrong bytes");
      return;
    }
    if (arrival.has[offset] || arrival.finishes > 0)
      Violate(stream, "had bytes handed over twice, or after its end");
    arrival.has[offset] = true;
    arrival.stream->arrived_in_part = true;
    arrival.bytes += bytes.size();
  }

  void OnFinish(Arrival& arrival, const Result<uint64_t>& size) {
    ++arrival.finishes;
    if (size.status().message().find("max_spill_bytes") != std::string::npos)
      Violate(*arrival.stream, "failed for lack of room, although its chunks could be spilled");
    if (!size.ok()) return;
    if (*size != arrival.stream->size || arrival.bytes != *size)
      Violate(*arrival.stream, "ended with bytes missing");
    arrival.stream->arrived_whole = true;
  }

  void Drain() {
    std::array<std::byte, 700> buffer{};
    // A read runs the loop, which may add more.
    for (size_t i = 0; i < arrivals_.size(); ++i) {  // NOLINT(modernize-loop-convert)
      Arrival& arrival = arrivals_[i];
      while (arrival.reader) {
        const Result<size_t> count = arrival.reader->Read(buffer, {});
        if (count.ok() && *count > 0) {
          OnBytes(arrival, arrival.bytes, Bytes(buffer.data(), *count));
        } else if (count.status().message().starts_with("byte ")) {
          break;
        } else {
          OnFinish(arrival, count.ok() ? Result<uint64_t>(arrival.bytes) : count.status());
          arrival.reader.reset();
        }
      }
    }
  }

  bool FillEveryChunk(Duration limit) {
    const size_t first = streams_.size();
    const size_t bytes = std::min(setup_.Get("chunks") * setup_.Get("chunk-size"), size_t{1024});
    bool all_taken = true;
    for (Node& node : harness_.nodes()) {
      StreamState* stream = node.alive && node.number > 1 ? Current(node, true) : nullptr;
      if (stream != nullptr) Write(*stream, bytes, false);
      all_taken = all_taken &&
                  (!node.alive || node.number == 1 || (stream != nullptr && stream->size == bytes));
    }
    return FinishWork(limit) && all_taken &&
           std::all_of(streams_.begin() + static_cast<ptrdiff_t>(first), streams_.end(),
                       std::mem_fn(&StreamState::succeeded));
  }

  Harness& harness_;
  const Line setup_;
  std::deque<StreamState> streams_;
  std::deque<Arrival> arrivals_;
  std::vector<std::optional<stream::Source>> sources_;
  stream::Receiver receiver_;
};

Line DrawStreamSetup(Random& random, uint32_t /*nodes*/) {
  return Line(StreamTransport().setup)
      .Set("chunks", 2 + random.Below(4))
      .Set("room", 1 + random.Below(3))
      .Set("lanes", 1 + random.Below(2))
      .Set("hold", random.Below(3) * 100 * kMicrosecond);
}

Line DrawStreamStep(Random& random, uint32_t nodes, const Line& /*setup*/) {
  const std::vector<KindSpec>& kinds = StreamTransport().steps;
  const uint64_t source = 2 + random.Below(nodes - 1);
  const uint64_t pick = random.Below(100);
  if (pick < 3) {
    return Line(FaultKinds(Dialect::kScenario)[static_cast<size_t>(Fault::kCorrupt)])
        .Set("after", 0);
  }
  if (pick < 20) return Line(kinds[kDrainStep]);
  if (pick < 35) {
    return Line(kinds[kCloseStep])
        .Set("node", source)
        .Set("by", random.Chance(0.2) ? 1 + random.Below(2) : 0);
  }
  Line write(kinds[kWriteStep]);
  write.Set("node", source).Set("size", 1 + random.Below(1500));
  return random.Chance(0.25) ? write.SetWord("ahead", "yes") : write;
}

TransportSpec MakeStreamTransport() {
  using enum KeySpec::Type;
  return {
      .name = "stream",
      .setup = {"stream",
                {{.name = "chunks", .fallback = 4, .min = 1, .max = 64},
                 {.name = "chunk-size", .type = kSize, .fallback = 512, .min = 1, .max = 1 << 16},
                 {.name = "room", .fallback = 2, .min = 1, .max = 64},
                 {.name = "lanes", .fallback = 2, .min = 1, .max = 8},
                 {.name = "hold", .type = kTime, .max = 500 * kMicrosecond}}},
      .steps = {{"write",
                 {kNodeKey,
                  {.name = "size", .type = kSize, .fallback = 512, .max = kLongestStream / 2},
                  {.name = "ahead", .type = kWord, .words = kNoOrYes}}},
                {"close", {kNodeKey, {.name = "by", .type = kWord, .words = kCloseBy}}},
                {"drain", {kNodeKey}}},
      .draw_setup = DrawStreamSetup,
      .draw_step = DrawStreamStep,
      .make = [](Harness& harness, const Line& setup) -> std::unique_ptr<Workload> {
        return std::make_unique<StreamWorkload>(harness, setup);
      }};
}

}  // namespace

const TransportSpec& StreamTransport() {
  static const TransportSpec transport = MakeStreamTransport();
  return transport;
}

}  // namespace fenceline::internal
