// The usual claim and the usual stamp, with no Python frame. `funcol/_agreement` has their twins,
// and owns all the state: these read and write the attributes of its objects.
#pragma once

#include <cstdint>

#include "binding.h"

namespace funcol {

struct Label {
  std::uint32_t by_order, content, by_place, is_opaque;
  std::uint64_t latest;
};

// The `_fields_` of an `Account`.
struct Tally {
  unsigned long long count, total, coarse_until, confirmed;
};

// One collective's turn at an `Audit`, as in `Audit._stamped`.
class Stamping {
 public:
  // `audit` has the attributes of one, or is None.
  explicit Stamping(PyObject* audit);

  // Whether the stamp is known. If not, nothing has changed, and Python has to take the call.
  bool is_usual() const { return is_usual_; }
  std::uint64_t stamp() const { return stamp_; }

  // Notes that the ranks have agreed. Like `end`, it returns false if it has set an error.
  bool mark();
  bool end();

 private:
  bool begin(PyObject* audit);

  Owned turn_, account_;
  Tally *tally_ = nullptr, stamped_{};
  std::uint64_t stamp_ = 0;
  bool is_usual_;
};

}  // namespace funcol
