// Incoming::SaveTo(), which is a sink like any other.
#include <fcntl.h>
#include <fenceline/stream.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>

#include "transport/base/descriptor.h"
#include "transport/base/errors.h"
#include "transport/base/files.h"
#include "transport/base/random.h"
#include "transport/base/text.h"
#include "transport/runtime/entry.h"

namespace fenceline::stream {
namespace {

// A file beside its final place. It has no name until it is whole, so that a killed process leaves
// nothing behind. NFS has no such files, so there it has a hidden name from the start.
class Draft {
 public:
  explicit Draft(const std::string& path)
      : path_(path),
        folder_(std::filesystem::path(path).remove_filename() += "."),
        draft_(fmt::format("{}/.fenceline-{:016x}", folder_, internal::SystemRandom())),
        file_(open(folder_.c_str(), O_WRONLY | O_TMPFILE | O_CLOEXEC, 0666)),
        is_named_(!file_) {
    if (!is_named_) return;
    file_ =
        internal::Descriptor(open(draft_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  }
  ~Draft() { unlink(draft_.c_str()); }

  Status Check(bool succeeded) const {
    const int error = errno;
    return succeeded ? Status()
                     : internal::SystemFailure(
                           fmt::format("cannot write '{}'", internal::Printable(path_)), error);
  }
  int file() const { return file_.get(); }

  Status Commit(uint64_t size) const {
    const internal::Descriptor folder(open(folder_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    return Check(folder && ftruncate(file(), static_cast<off_t>(size)) == 0 && fsync(file()) == 0 &&
                 (is_named_ || Name()) && std::rename(draft_.c_str(), path_.c_str()) == 0 &&
                 fsync(folder.get()) == 0);
  }

 private:
  bool Name() const {
    const std::string unnamed = fmt::format("/proc/self/fd/{}", file());
    return linkat(AT_FDCWD, unnamed.c_str(), AT_FDCWD, draft_.c_str(), AT_SYMLINK_FOLLOW) == 0;
  }

  const std::string path_;
  const std::string folder_;
  const std::string draft_;
  internal::Descriptor file_;
  const bool is_named_;
};

}  // namespace

Status Incoming::SaveTo(const std::string& path, std::function<void(const Status&)> on_done) {
  if (!handle_ || handle_.loop().inherited()) return internal::HandleClosed();
  const auto draft = std::make_shared<Draft>(path);
  if (Status status = draft->Check(draft->file() >= 0); !status.ok()) {
    Refuse(status.message());
    return status;
  }
  return Consume({.write =
                      [draft](uint64_t offset, Bytes bytes) {
                        return draft->Check(internal::WriteAt(draft->file(), offset, bytes));
                      },
                  .finish =
                      [draft, on_done = std::move(on_done)](const Result<uint64_t>& size) {
                        Status status = size.ok() ? draft->Commit(*size) : size.status();
                        if (on_done) on_done(status);
                        return status;
                      }});
}

}  // namespace fenceline::stream
