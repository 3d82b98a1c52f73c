#pragma once

#include <map>
#include <string>
#include <vector>

#include "checkpoint/walk.h"

namespace fenceline::internal::checkpoint {

// Tells whether a link will lead to the same thing at the receiver, which has only what is sent.
class LinkCheck {
 public:
  explicit LinkCheck(const std::vector<Item>& items);

  // Throws a usage error if it will not. One that dangles or loops within what is sent passes.
  void Require(const Found& link) const;

 private:
  bool StaysInside(const Found& link) const;

  // Of the items, by their paths. Those of the folders on their way are empty.
  std::map<std::string, std::string> sources_;
};

}  // namespace fenceline::internal::checkpoint
