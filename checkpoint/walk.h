#pragma once

#include <sys/stat.h>

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/entry.h"
#include "checkpoint/exclusions.h"

namespace fenceline::internal::checkpoint {

class Input;

// Something to send, and the path that it arrives under. With none of the other three, it is an
// empty folder.
struct Item {
  std::string path;
  std::string source = {};  // A path here.
  std::optional<Bytes> memory = {};
  std::shared_ptr<Input> input = {};
};

// Refuses what is missing. An empty `path` means its last name.
Item ItemAt(const std::string& source, const std::string& path = {});

struct WalkOptions {
  Links links = Links::kInside;
  Exclusions exclusions = {};
  uint32_t umask = 0;  // For what is not on a disk.
};

// This process's.
uint32_t Umask();

struct Found {
  Entry entry;
  const Item* item = nullptr;
  std::string source = {};  // Its path here, if it is on a disk.
  struct stat status = {};
  bool is_left_out = false;  // A socket, a pipe or a device.
  bool is_followed = false;  // `source` is a link, and the rest is about what it leads to.
  std::span<const std::string> names = {};  // Of what a folder holds, during the visit.
};

using Visit = std::function<void(const Found&)>;

// Visits all that there is, and the folders on its way, in an order that depends only on the names.
void Walk(const Item& item, const WalkOptions& options, const Visit& visit);

std::string ReadLink(const std::string& source);

}  // namespace fenceline::internal::checkpoint
