#include "simulation/shrink.h"

#include <algorithm>

#include "fault/plan.h"

namespace fenceline::internal {

bool AnySmaller(const std::vector<Line>& lines,
                const std::function<bool(std::vector<Line>)>& visit) {
  for (size_t stretch = lines.size(); stretch > 0;
       stretch = stretch > 4 ? stretch / 2 : stretch - 1) {
    // From the end, where removing a line changes the timing of nothing else.
    for (size_t end = lines.size(); end >= stretch; end -= stretch > 4 ? stretch : 1) {
      std::vector<Line> shorter = lines;
      shorter.erase(shorter.begin() + static_cast<ptrdiff_t>(end - stretch),
                    shorter.begin() + static_cast<ptrdiff_t>(end));
      if (visit(std::move(shorter))) return true;
    }
  }
  for (size_t i = 0; i < lines.size(); ++i) {
    if (i > 0 && lines[i - 1].Is("wait") && lines[i].Is("wait")) {
      std::vector<Line> joined = lines;
      joined[i - 1].Set("for", std::min(lines[i - 1].Get("for") + lines[i].Get("for"),
                                        lines[i].kind().keys[0].max));
      joined.erase(joined.begin() + static_cast<ptrdiff_t>(i));
      if (visit(std::move(joined))) return true;
    }
    for (const Line& plainer : PlainerLines(lines[i])) {
      std::vector<Line> changed = lines;
      changed[i] = plainer;
      if (visit(std::move(changed))) return true;
    }
  }
  return false;
}

std::vector<Line> Shrink(std::vector<Line> lines,
                         const std::function<bool(const std::vector<Line>&)>& fails) {
  std::vector<Line> next;
  const auto keep_if_failing = [&](std::vector<Line> smaller) {
    next = std::move(smaller);
    return fails(next);
  };
  while (AnySmaller(lines, keep_if_failing)) lines = next;
  return lines;
}

}  // namespace fenceline::internal
