#pragma once

#include <map>
#include <string>
#include <vector>

#include "checkpoint/walk.h"

namespace fenceline::checkpoint {

// Tells whether a link will lead to the same thing at the receiver, which has only what is sent.
class LinkCheck {
 public:
  explicit LinkCheck(const std::vector<Root>& roots);

  // Throws a usage error if it will not. One that dangles or loops within what is sent passes.
  void Require(const Found& link) const;

 private:
  bool StaysInside(const Found& link) const;

  std::map<std::string, std::string> sources_;  // Of the roots, by name.
};

}  // namespace fenceline::checkpoint
