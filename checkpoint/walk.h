#pragma once

#include <sys/stat.h>

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/protocol.h"

namespace fenceline::checkpoint {

// Something to send, and the name that it arrives under.
struct Root {
  std::string source;  // "-" is standard input.
  std::string name;
};

// Refuses what is missing, and two of one name.
std::vector<Root> FindRoots(const std::vector<std::string>& paths, const std::string& stdin_name);

enum class Links : uint8_t {
  kInside,  // They are sent as links, and must not lead out of what is sent.
  kKeep,
  kFollow,
};

struct Found {
  Entry entry;
  std::string source;  // Its path here.
  struct stat status = {};
  bool is_left_out = false;  // A socket, a pipe or a device.
  bool is_followed = false;  // `source` is a link, and the rest is about what it leads to.
  std::span<const std::string> names = {};  // Of what a folder holds, during the visit.
};

using Visit = std::function<void(const Found&)>;

// Visits all that there is, in an order that depends only on the names.
void Walk(const std::vector<Root>& roots, Links links, const Visit& visit);

std::string ReadLink(const std::string& source);

}  // namespace fenceline::checkpoint
