#include "transport/base/files.h"

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "transport/base/descriptor.h"
#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::internal {

Result<std::string> ReadFile(const std::string& path, size_t limit) {
  const std::string name = Printable(path);
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::string contents;
  std::array<char, 4096> buffer{};
  while (file && contents.size() <= limit) {
    const ssize_t count = read(file.get(), buffer.data(), buffer.size());
    if (count == 0) return contents;
    if (count < 0) break;
    contents.append(buffer.data(), count);
  }
  if (contents.size() <= limit) return SystemFailure(fmt::format("cannot read '{}'", name), errno);
  return Failure(Code::kInvalidArgument, "'{}' is larger than the limit of {}; check the path",
                 name, FormatSize(limit));
}

Status WriteFile(const std::string& path, std::string_view contents) {
  const Descriptor file(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
  while (file) {
    if (contents.empty()) return {};
    const ssize_t count = write(file.get(), contents.data(), contents.size());
    if (count < 0) break;
    contents.remove_prefix(count);
  }
  const int error = errno;
  return SystemFailure(fmt::format("cannot write '{}'", Printable(path)), error);
}

bool WriteAt(int file, uint64_t offset, std::span<const std::byte> bytes) {
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t count =
        pwrite(file, &bytes[done], bytes.size() - done, static_cast<off_t>(offset + done));
    if (count < 0 && errno != EINTR) return false;
    done += std::max<ssize_t>(count, 0);
  }
  return true;
}

ptrdiff_t ReadAt(int file, uint64_t offset, std::span<std::byte> into) {
  size_t done = 0;
  while (done < into.size()) {
    const ssize_t count =
        pread(file, &into[done], into.size() - done, static_cast<off_t>(offset + done));
    if (count == 0) break;
    if (count < 0 && errno != EINTR) return count;
    done += std::max<ssize_t>(count, 0);
  }
  return static_cast<ptrdiff_t>(done);
}

}  // namespace fenceline::internal
