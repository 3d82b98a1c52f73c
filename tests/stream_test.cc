// Checkpoint streaming as a library, on every device.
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
  const stream::Sink sink{
      .write =
          [&](uint64_t offset, Bytes bytes) {
            const std::scoped_lock lock(mutex);
            return written[offset] = bytes.text(), Status();
          },
      .finish = [&](const Result<uint64_t>& size) { return sizes.push_back(*size), Status(); }};
  std::array writers{source.Open("near").value(), other.Open("far").value(),
                     source.Open("").value()};
  for (const char* name : {"near", "far", ""}) ASSERT_TRUE(Take(name).Consume(sink).ok());
  constexpr uint64_t kFar = uint64_t{1} << 62;
  EXPECT_TRUE(writers[0].WriteAt(5, "near").ok());
  EXPECT_TRUE(writers[1].WriteAt(kFar, "far").ok());
  EXPECT_EQ(writers[1].WriteAt(stream::kMaxStreamBytes, "x").code(), Code::kInvalidArgument);
  for (stream::Writer& writer : writers) EXPECT_EQ(writer.Close().message(), "");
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

TEST_P(Stream, AReceiverMayLeaveAsSoonAsItHasReadTheEnd) {
  if (rig.cluster() == nullptr)
    GTEST_SKIP() << "it waits only a moment, which a real machine may miss";
  Start();
  stream::Writer writer = source.Open("last").value();
  EXPECT_TRUE(writer.Append("words").ok());
  std::optional<Status> closed;
  EXPECT_TRUE(writer.Close([&](const Status& status) { closed = status; }).ok());
  stream::Reader reader = Take("last").Read().value();
  EXPECT_EQ(Read(reader, 100), "words");
  receiver = {};
  ASSERT_TRUE(closed.has_value());
  EXPECT_EQ(closed->message(), "");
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
