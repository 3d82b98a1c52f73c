// Checkpoint streaming as a library, on every device.
#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <future>
#include <mutex>

#include "tests/support/process.h"
#include "tests/support/rig.h"

namespace fenceline::test {
namespace {

class Stream : public ::testing::TestWithParam<std::string> {
 protected:
  void Start(const stream::ReceiverOptions& options = {}) {
    receiver = stream::Receiver::Start(host, options, [this](stream::Incoming incoming) {
                 const std::scoped_lock lock(mutex);
                 const std::string name = incoming.name();
                 arrived[name] = std::move(incoming);
               }).value();
    source = stream::Source::Connect(engine, address, {.chunks = 4, .chunk_bytes = 4096}).value();
    if (rig.cluster() == nullptr) runners.emplace_back(host);
    if (rig.cluster() == nullptr) runners.emplace_back(engine);
  }

  stream::Incoming Take(const std::string& name) {
    EXPECT_TRUE(rig.RunUntil([&] {
      const std::scoped_lock lock(mutex);
      return arrived.contains(name);
    }));
    const std::scoped_lock lock(mutex);
    return std::move(arrived.extract(name).mapped());
  }

  static std::string Read(stream::Reader& reader, size_t bytes) {
    std::string text(bytes, '?');
    for (std::span rest = std::as_writable_bytes(std::span(text)); !rest.empty();) {
      const size_t count = reader.Read(rest, kPatience).value();
      if (count == 0) return text.substr(0, bytes - rest.size());
      rest = rest.subspan(count);
    }
    return text;
  }

  // Writes all without blocking, and reads `reader` for a byte that has not come meanwhile.
  void WriteWhileStarving(stream::Writer& writer, uint64_t offset, Bytes bytes,
                          stream::Reader& reader) {
    std::array<std::byte, 1> byte{};
    for (int rounds = 0; !bytes.empty(); ++rounds) {
      ASSERT_LT(rounds, 60'000) << "the pool is stuck";
      const size_t taken = writer.TryWriteAt(offset, bytes).value();
      offset += taken;
      bytes = bytes.subspan(taken);
      ASSERT_EQ(reader.Read(byte, 1ms).status().code(), Code::kTimeout);
    }
  }

  static std::future<Status> CloseLater(stream::Writer& writer) {
    const auto promise = std::make_shared<std::promise<Status>>();
    EXPECT_TRUE(writer.Close([promise](const Status& status) { promise->set_value(status); }).ok());
    return promise->get_future();
  }

  Status Await(std::future<Status>& future) {
    const auto is_ready = [&] { return future.wait_for(0s) == std::future_status::ready; };
    return rig.RunUntil(is_ready) ? future.get() : Status(Code::kTimeout, "it never came");
  }

  // Of the spill file, which has no name.
  static struct stat SpillStatus(const std::string& folder) {
    struct stat status{};
    for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
      std::error_code closed;
      if (std::filesystem::read_symlink(entry, closed).string().starts_with(folder + "/fenceline-"))
        stat(entry.path().c_str(), &status);
    }
    return status;
  }

  static std::string NewFolder(const std::string& name) {
    std::filesystem::create_directories(::testing::TempDir() + name);
    return std::filesystem::canonical(::testing::TempDir() + name);
  }

  Rig rig{GetParam()};
  Engine& host = rig.Start("receiver");
  Engine& engine = rig.Start("source");
  std::string address = host.Listen("127.0.0.1:0").value();
  std::mutex mutex;
  std::map<std::string, stream::Incoming> arrived;
  stream::Receiver receiver;
  stream::Source source;
  std::vector<Runner> runners;
};

TEST_P(Stream, SmallWritesShareChunksAndAFileAppearsOnlyWhenItIsWhole) {
  Start();
  const std::string path = TemporaryFile("saved", "older");
  const std::string bytes = Pattern(200'000, 1);
  stream::Writer writer = source.Open("file").value();
  ASSERT_EQ(Take("file").SaveTo(path).message(), "");
  for (size_t at = 0; at < bytes.size(); at += 100)
    ASSERT_TRUE(writer.Append(bytes.substr(at, 100)).ok());
  EXPECT_EQ(Contents(path), "older");
  // So that a killed process leaves nothing behind.
  for (const auto& entry : std::filesystem::directory_iterator(::testing::TempDir())) {
    EXPECT_FALSE(entry.path().filename().string().starts_with(".fenceline-")) << entry.path();
  }
  EXPECT_EQ(writer.Close().message(), "");
  EXPECT_TRUE(Contents(path) == bytes);
  if (rig.cluster() != nullptr) {
    EXPECT_LT(host.counters().at("stream_chunks_pulled"), 60U);
  }
  EXPECT_EQ(writer.Append("late").code(), Code::kClosed);
}

TEST_P(Stream, SeveralSourcesAreServedAndOffsetsHave64Bits) {
  Start();
  stream::Source other = stream::Source::Connect(engine, address).value();
  std::map<uint64_t, std::string> written;
  std::vector<uint64_t> sizes;
  const stream::Sink sink{.write =
                              [&](uint64_t offset, Bytes bytes) {
                                const std::scoped_lock lock(mutex);
                                return written[offset] = bytes.text(), Status();
                              },
                          .finish =
                              [&](const Result<uint64_t>& size) {
                                const std::scoped_lock lock(mutex);
                                return sizes.push_back(*size), Status();
                              }};
  std::array writers{source.Open("near").value(), other.Open("far").value(),
                     source.Open("").value()};
  for (const char* name : {"near", "far", ""}) ASSERT_TRUE(Take(name).Consume(sink).ok());
  constexpr uint64_t kFar = uint64_t{1} << 62;
  EXPECT_TRUE(writers[0].WriteAt(5, "near").ok());
  EXPECT_TRUE(writers[1].WriteAt(kFar, "far").ok());
  EXPECT_EQ(writers[1].WriteAt(stream::kMaxStreamBytes, "x").code(), Code::kInvalidArgument);
  for (stream::Writer& writer : writers) EXPECT_EQ(writer.Close().message(), "");
  // Close() has waited for the sink, but TSan sees no order through memory that is mapped twice.
  const std::scoped_lock lock(mutex);
  EXPECT_THAT(written, ::testing::ElementsAre(std::pair(5, "near"), std::pair(kFar, "far")));
  EXPECT_THAT(sizes, ::testing::ElementsAre(9, kFar + 3, 0));
}

TEST_P(Stream, AReaderStartsEarlyAndChunksThatComeAheadCannotStallIt) {
  Start({.chunks = 2, .spill_folder = ::testing::TempDir()});
  const std::string bytes = Pattern(100'000, 2);
  stream::Writer writer = source.Open("first").value();
  stream::Writer second = source.Open("second").value();
  stream::Reader reader = Take("first").Read().value();
  stream::Reader unread = Take("second").Read().value();
  EXPECT_TRUE(writer.Append(bytes.substr(0, 10)).ok());
  EXPECT_EQ(Read(reader, 10), bytes.substr(0, 10));

  WriteWhileStarving(writer, 20, Bytes(bytes).subspan(20), reader);
  WriteWhileStarving(second, 7, bytes, reader);
  WriteWhileStarving(writer, bytes.size() + 5, "!", reader);
  std::array<std::byte, 1> byte{};
  while (writer.TryWriteAt(10, bytes.substr(10, 10)).value() == 0)
    ASSERT_FALSE(reader.Read(byte, 1ms).ok());
  std::atomic<int> closed = 0;
  for (stream::Writer* each : {&writer, &second})
    EXPECT_TRUE(each->Close([&](const Status& status) { closed += status.ok(); }).ok());
  EXPECT_TRUE(Read(reader, 200'000) == bytes.substr(10) + std::string(5, '\0') + "!");
  EXPECT_TRUE(Read(unread, 200'000) == std::string(7, '\0') + bytes);
  EXPECT_TRUE(rig.RunUntil([&] { return closed == 2; }));
}

TEST_P(Stream, ManyThreadsAppendWholeRecords) {
  if (rig.cluster() != nullptr) GTEST_SKIP() << "a simulated cluster belongs to one thread";
  Start();
  const std::string path = ::testing::TempDir() + "log";
  stream::Writer writer = source.Open("log").value();
  ASSERT_TRUE(Take("log").SaveTo(path).ok());
  constexpr size_t kRecord = 3000;
  {
    std::vector<std::jthread> threads;
    for (const char letter : {'a', 'b', 'c', 'd'}) {
      threads.emplace_back([&, letter] {
        for (int i = 0; i < 25; ++i) EXPECT_TRUE(writer.Append(std::string(kRecord, letter)).ok());
      });
    }
  }
  EXPECT_EQ(writer.Close().message(), "");
  const std::string log = Contents(path);
  EXPECT_EQ(std::ranges::count(log, 'c'), 25 * kRecord);
  ASSERT_EQ(log.size(), 100 * kRecord);
  for (size_t at = 0; at < log.size(); at += kRecord)
    EXPECT_TRUE(log.substr(at, kRecord) == std::string(kRecord, log[at]));
}

TEST_P(Stream, AFailureOnEitherSideReachesTheOther) {
  Start();
  stream::Writer refused = source.Open("refused").value();
  Take("refused").Refuse("no room");
  EXPECT_EQ(refused.Close().message(), "no room");

  stream::Writer failing = source.Open("failing").value();
  (void)Take("failing").Consume(
      {.write = [](uint64_t, Bytes) { return Status(Code::kUnavailable, "disk full"); }});
  Status status;
  for (int i = 0; i < 1000 && status.ok(); ++i) status = failing.Append(Pattern(4096, i));
  EXPECT_EQ(status.message(), "disk full");

  stream::Writer aborted = source.Open("aborted").value();
  stream::Reader reader = Take("aborted").Read().value();
  aborted.Abort({Code::kUnavailable, "the job died"});
  std::array<std::byte, 1> byte{};
  EXPECT_EQ(reader.Read(byte, kPatience).status().message(), "the job died");

  source = stream::Source::Connect(engine, address, {.service = "none", .timeout = 200ms}).value();
  EXPECT_EQ(source.Open("lost")->Close().code(), Code::kTimeout);
  EXPECT_THAT(stream::Source::Connect(engine, address, {.chunks = 0}).status().message(),
              HasSubstr("1 to 4096 chunks"));
}

TEST_P(Stream, AReaderOrASourceThatIsDestroyedEarlyFailsTheOtherSideAtOnce) {
  Start({.timeout = kForever});
  stream::Writer unread = source.Open("unread").value();
  Take("unread").Read().value();
  EXPECT_THAT(unread.Close().message(), HasSubstr("the reader stopped before the end"));

  const stream::Writer unfinished = source.Open("unfinished").value();
  stream::Reader reader = Take("unfinished").Read().value();
  source = {};
  std::array<std::byte, 1> byte{};
  EXPECT_EQ(reader.Read(byte, kPatience).status().code(), Code::kCancelled);
}

TEST_P(Stream, ASourceHasOnePoolAndGivesItBack) {
  Start({.chunks = 4, .max_pool_bytes = 4 * 4096, .timeout = kForever});
  for (const char* name : {"first", "second"}) {
    stream::Writer writer = source.Open(name).value();
    ASSERT_TRUE(Take(name).Consume({.write = [](uint64_t, Bytes) { return Status(); }}).ok());
    ASSERT_TRUE(writer.Append(Pattern(50'000, 1)).ok() && writer.Close().ok());
    EXPECT_TRUE(rig.RunUntil([&] { return host.counters().at("lanes_open") == 2; }));
    source = stream::Source::Connect(engine, address, {.chunks = 4, .chunk_bytes = 4096}).value();
  }
}

TEST_P(Stream, AReaderThatDoesNotReadCannotStarveASink) {
  Start({.chunks = 2});
  stream::Writer idle = source.Open("idle").value();
  const stream::Reader reader = Take("idle").Read().value();
  ASSERT_TRUE(idle.Append(Pattern(2 * 4096, 1)).ok());
  ASSERT_TRUE(rig.RunUntil([&] { return host.counters().at("stream_chunks_pulled") == 2; }));
  stream::Writer busy = source.Open("busy").value();
  ASSERT_TRUE(Take("busy").Consume({.write = [](uint64_t, Bytes) { return Status(); }}).ok());
  ASSERT_TRUE(busy.Append("bytes").ok());
  EXPECT_EQ(busy.Close().message(), "");
}

TEST_P(Stream, TheSpillFileHoldsNoMoreThanTheWritersAreAhead) {
  const std::string folder = NewFolder("spill");
  Start({.chunks = 2, .spill_folder = folder});
  constexpr size_t kPiece = 1000;
  constexpr size_t kPieces = 400;
  constexpr size_t kAhead = 20;
  const std::string bytes = Pattern(kPiece * kPieces, 4);
  stream::Writer writer = source.Open("ahead").value();
  stream::Reader reader = Take("ahead").Read().value();
  std::string got;
  off_t largest = 0;
  const auto read_some = [&] {
    std::array<std::byte, 700> into{};
    const Result<size_t> count = reader.Read(into, 1ms);
    if (count.status().code() != Code::kTimeout) got += Bytes(into.data(), *count).text();
    largest = std::max(largest, SpillStatus(folder).st_size);
  };
  const auto write = [&](size_t piece) {
    while (*writer.TryWriteAt(piece * kPiece, Bytes(bytes).subspan(piece * kPiece, kPiece)) == 0)
      read_some();
  };
  for (size_t even = 0; even < kPieces + kAhead; even += 2) {
    if (even + 1 < kPieces) write(even + 1);
    if (even >= kAhead) write(even - kAhead);
  }
  while (got.size() < bytes.size()) read_some();
  EXPECT_TRUE(got == bytes);
  EXPECT_GT(largest, 0);
  EXPECT_LE(largest, 2 * kAhead * kPiece);
}

TEST_P(Stream, AFullSpillFilePushesBackUntilAReaderMakesRoom) {
  const std::string folder = NewFolder("full");
  constexpr size_t kLimit = 20'000;
  Start({.chunks = 2, .spill_folder = folder, .max_spill_bytes = kLimit});
  stream::Writer idle = source.Open("idle").value();
  stream::Reader starving = Take("idle").Read().value();
  stream::Writer writer = source.Open("fast").value();
  stream::Reader slow = Take("fast").Read().value();
  const std::string bytes = Pattern(100'000, 5);
  // With this there, its reader can always make room.
  ASSERT_TRUE(writer.Append(bytes.substr(0, 2)).ok());
  std::string got = Read(slow, 1);
  size_t written = 2;
  const auto write_and_starve = [&] {
    written += *writer.TryWriteAt(written, Bytes(bytes).subspan(written));
    std::array<std::byte, 1> byte{};
    ASSERT_EQ(starving.Read(byte, 1ms).status().code(), Code::kTimeout);
    ASSERT_LE(SpillStatus(folder).st_size, kLimit);
  };
  while (written < kLimit + 4096 && !HasFailure()) write_and_starve();
  for (int i = 0; i < 50; ++i) write_and_starve();
  EXPECT_LE(written, kLimit + ((2 + 4) * 4096) + 1);
  while (got.size() < bytes.size() && !HasFailure()) {
    write_and_starve();
    got += Read(slow, std::min<size_t>(written - got.size(), 5000));
  }
  EXPECT_TRUE(got == bytes);
}

TEST_P(Stream, AStreamFailsIfNoReaderCanMakeRoomOrNoneDoes) {
  Start({.chunks = 2,
         .spill_folder = NewFolder("stuck"),
         .timeout = rig.cluster() != nullptr ? 1s : kPatience,
         .max_spill_bytes = 20'000});
  const std::string bytes = Pattern(100'000, 6);
  stream::Writer idle = source.Open("idle").value();
  stream::Reader starving = Take("idle").Read().value();
  // The second waits for half the timeout, which only virtual time can afford.
  for (const size_t start :
       rig.cluster() != nullptr ? std::vector<size_t>{1, 0} : std::vector<size_t>{1}) {
    stream::Writer writer = source.Open("ahead").value();
    stream::Reader reader = Take("ahead").Read().value();
    std::array<std::byte, 1> byte{};
    const Duration began = engine.now();
    Result<size_t> taken = 0;
    for (size_t at = start; taken.ok(); taken = writer.TryWriteAt(at, Bytes(bytes).subspan(at))) {
      ASSERT_LT(engine.now() - began, kPatience / 4);
      ASSERT_EQ(starving.Read(byte, 1ms).status().code(), Code::kTimeout);
      at += *taken;
    }
    EXPECT_THAT(taken.status().message(), HasSubstr("max_spill_bytes"));
    EXPECT_THAT(reader.Read(byte).status().message(), HasSubstr("max_spill_bytes"));
    if (rig.cluster() != nullptr) {
      EXPECT_EQ(engine.now() - began >= 500ms, start == 0);
    }
  }
  ASSERT_TRUE(idle.Append("unharmed").ok());
  EXPECT_EQ(Read(starving, 8), "unharmed");
}

TEST_P(Stream, AnOverlappingWriteAndAnEmptyCallbackAreRefusedAndDoNoHarm) {
  Start();
  const std::string path = ::testing::TempDir() + "refusals";
  stream::Writer writer = source.Open("file").value();
  stream::Incoming incoming = Take("file");
  EXPECT_EQ(incoming.Consume({}).code(), Code::kInvalidArgument);
  ASSERT_TRUE(incoming.SaveTo(path).ok());
  ASSERT_TRUE(writer.WriteAt(2, "cd").ok());
  for (const uint64_t offset : {1, 2, 3})
    EXPECT_EQ(writer.WriteAt(offset, "XX").code(), Code::kInvalidArgument);
  EXPECT_EQ(writer.TryWriteAt(0, "XXXXXX").status().code(), Code::kInvalidArgument);
  EXPECT_EQ(writer.WriteAt(0, 2, {}).code(), Code::kInvalidArgument);
  EXPECT_EQ(writer.Close({}).code(), Code::kInvalidArgument);
  ASSERT_TRUE(writer.Append("ef").ok() && writer.WriteAt(0, "ab").ok());
  EXPECT_EQ(writer.Close().message(), "");
  EXPECT_EQ(Contents(path), "abcdef");
}

TEST_P(Stream, AReceiverMayLeaveAsSoonAsItHasReadTheEnd) {
  Start();
  stream::Writer older = source.Open("older").value();
  const stream::Reader unfinished = Take("older").Read().value();
  stream::Writer writer = source.Open("last").value();
  ASSERT_TRUE(writer.Append("words").ok());
  std::future<Status> closed = CloseLater(writer);
  stream::Reader reader = Take("last").Read().value();
  EXPECT_EQ(Read(reader, 100), "words");
  receiver = {};
  EXPECT_EQ(Await(closed).message(), "");
  EXPECT_EQ(older.Close().code(), Code::kStale);
}

TEST_P(Stream, SoMayItsEngine) {
  Start();
  stream::Writer writer = source.Open("last").value();
  std::future<Status> closed = CloseLater(writer);
  stream::Reader reader = Take("last").Read().value();
  EXPECT_EQ(Read(reader, 100), "");
  host.Close();
  EXPECT_EQ(Await(closed).message(), "");
}

TEST_P(Stream, AReceiverThatLeavesWaitsForASlowSinkAndPassesOnItsResult) {
  if (rig.cluster() != nullptr) GTEST_SKIP() << "a simulated cluster has no I/O threads";
  Start();
  stream::Writer writer = source.Open("slow").value();
  std::future<Status> closed = CloseLater(writer);
  std::promise<void> finishing;
  const auto finish = [&](const Result<uint64_t>& /*size*/) {
    finishing.set_value();
    std::this_thread::sleep_for(400ms);
    return Status();
  };
  ASSERT_TRUE(Take("slow")
                  .Consume({.write = [](uint64_t, Bytes) { return Status(); }, .finish = finish})
                  .ok());
  finishing.get_future().wait();
  receiver = {};
  EXPECT_EQ(Await(closed).message(), "");
}

TEST_P(Stream, AStreamThatWasClosedOutlivesItsSourceAndItsEngine) {
  Start();
  for (const bool by_engine : {false, true}) {
    source = stream::Source::Connect(engine, address).value();
    stream::Writer writer = source.Open("late").value();
    const std::string path = TemporaryFile("late", "older");
    ASSERT_TRUE(Take("late").SaveTo(path).ok());
    ASSERT_TRUE(writer.Append("words").ok());
    std::future<Status> closed = CloseLater(writer);
    if (by_engine) engine.Close();
    source = {};
    EXPECT_EQ(Await(closed).message(), "");
    EXPECT_EQ(Contents(path), "words");
  }
}

INSTANTIATE_TEST_SUITE_P(Device, Stream, ::testing::ValuesIn(AllDevices()), ParameterName);

TEST(StreamFaults, ABadChunkIsPulledAgain) {
  Engine host = Open("sim", {.faults = "corrupt every=7"}).value();
  const std::string path = ::testing::TempDir() + "corrupted";
  const stream::Receiver receiver =
      stream::Receiver::Start(host, {}, [&](stream::Incoming incoming) {
        EXPECT_TRUE(incoming.SaveTo(path).ok());
      }).value();
  const Runner runner(host);
  Engine engine = Open("sim").value();
  stream::Source source =
      stream::Source::Connect(engine, host.Listen("127.0.0.1:0").value(), {.chunk_bytes = 4096})
          .value();
  stream::Writer writer = source.Open("file").value();
  const std::string bytes = Pattern(500'000, 3);
  EXPECT_TRUE(writer.Append(bytes).ok());
  EXPECT_EQ(writer.Close().message(), "");
  EXPECT_TRUE(Contents(path) == bytes);
  EXPECT_GT(host.counters().at("stream_chunks_bad"), 10U);
}

}  // namespace
}  // namespace fenceline::test
