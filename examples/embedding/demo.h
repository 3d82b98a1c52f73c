#pragma once

#include <string>

namespace embedding {

// Tells the story on standard output. Returns whether every check passed.
bool RunDemo(const std::string& device);

}  // namespace embedding
