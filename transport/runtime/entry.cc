#include "transport/runtime/entry.h"

namespace fenceline {

// What a forked child has inherited is its parent's to close.
void detail::CloseHandle(internal::Loop& loop, internal::Counted& state, Closer closer) {
  if (loop.inherited()) return;
  const internal::Entry entry(loop);
  ++loop.closing_handles();
  closer(loop, state);
  --loop.closing_handles();
  state.Unref();
  loop.Drop();
}

Status internal::HandleClosed() {
  return {Code::kClosed,
          "this object is empty, has closed, or was inherited through fork; make a new one"};
}

}  // namespace fenceline
