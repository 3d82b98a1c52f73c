// A sharded embedding table over slot RPC. Row `key` lives on shard `key % kShards`.
#pragma once

#include <fenceline/fenceline.h>

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace embedding {

inline constexpr uint32_t kShards = 2;
inline constexpr uint32_t kRowsPerShard = 4096;

using Row = std::array<float, 128>;
using ShardRows = std::array<Row, kRowsPerShard>;

struct Update {
  uint32_t key = 0;
  Row row{};
};

// Serves `rows` for as long as it lives.
class Shard {
 public:
  Shard(fenceline::Engine& engine, uint32_t index, ShardRows& rows);

 private:
  void Get(fenceline::rpc::Request request);
  void Put(fenceline::rpc::Request request);

  ShardRows& rows_;
  fenceline::Memory memory_;
  std::vector<fenceline::Bytes> gathered_;
  fenceline::rpc::Server server_;
};

// Each call takes keys of one shard.
class Table {
 public:
  Table(fenceline::Engine& engine, std::vector<std::string> addresses);

  // On success the answer's data is one Row for each key.
  fenceline::rpc::Answer Get(std::span<const uint32_t> keys);
  fenceline::rpc::Answer Put(std::span<const Update> updates);

 private:
  fenceline::rpc::Client client_;
};

}  // namespace embedding
