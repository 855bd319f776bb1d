// The protocol by which a block advances in step with the blocks of the same index on its peers.
//
// In a step a block writes into its lane in each peer's memory, raises its flag there, and waits
// for the flags in its own. So a rank reads and spins only on its own memory, and nobody needs that
// once its kernel has ended. Lanes and flags come in pairs, used in turn, and no closing barrier is
// needed: a lane is filled again two steps later, and by then its reader has raised the flag of the
// step between, which it does only after reading.
//
// A `Machine` is one thread's view of CUDA: see `runtime.cu`, and `tests/emulator.h` for the host.
#pragma once

#include "formats.h"
#include "job.h"

namespace funcol::cuda {
namespace {

// All threads of a block make the same calls, and get the same answers.
template <class Machine>
class Steps {
 public:
  FUNCOL_DEVICE Steps(const Job& job, const Machine& machine)
      : job_(job), machine_(machine), own_(*job.caller.headers[job.caller.rank]) {}

  // Returns false after any fault, since the ranks are then out of step for good.
  FUNCOL_DEVICE bool begin() {
    bool refused = false;
    if (machine_.thread() == 0) {
      refused = machine_.load(own_.failed) != 0;
      if (machine_.exchange(own_.busy[machine_.block()], 1) != 0) {
        report(kOverlap, 0);
        refused = true;
      }
    }
    step_ = machine_.load(own_.steps[machine_.block()]);
    return !machine_.barrier_or(refused);
  }

  FUNCOL_DEVICE void end() const {
    if (machine_.thread() != 0) return;
    machine_.store(own_.steps[machine_.block()], step_);
    machine_.store(own_.busy[machine_.block()], 0);
  }

  // This rank's lane to a peer for the coming step, and a peer's lane of the step just taken.
  FUNCOL_DEVICE char* outbox(int peer) const { return lane(peer, job_.caller.rank, step_ + 1); }
  FUNCOL_DEVICE char* inbox(int peer) const { return lane(job_.caller.rank, peer, step_); }

  // Publishes the outboxes, waits for the inboxes and compares the calls. Returns false after a
  // fault. Afterwards `has_more` tells whether any rank passed true.
  FUNCOL_DEVICE bool step(bool& has_more) {
    const int size = job_.caller.size;
    ++step_;
    // A release covers the writes of other threads only once they have passed a barrier with it.
    machine_.barrier();
    for (int peer = machine_.thread(); peer < size; peer += machine_.threads()) {
      Flag& theirs = flag(peer, job_.caller.rank);
      theirs.has_more = has_more;
      theirs.digest = job_.digest;
      theirs.balance = job_.balance;
      machine_.release(theirs.step, step_);
    }
    bool gave_up = false;
    for (int peer = machine_.thread(); peer < size && !gave_up; peer += machine_.threads()) {
      gave_up = !wait_for(peer);
    }
    if (machine_.barrier_or(gave_up)) return false;

    bool same = true;
    std::uint64_t balance = 0;
    for (int peer = 0; peer < size; ++peer) {
      const Flag& theirs = flag(job_.caller.rank, peer);
      same &= theirs.digest == job_.digest;
      balance += theirs.balance;
      has_more |= theirs.has_more != 0;
    }
    if (same && balance == 0) return true;
    if (machine_.thread() == 0) report(kMismatch, 0);
    return false;
  }

 private:
  static constexpr std::uint64_t kMillisecond = 1000 * 1000;
  static constexpr std::uint64_t kLongWaitMs = 100;

  FUNCOL_DEVICE Flag& flag(int receiver, int sender) const {
    return job_.caller.headers[receiver]->flags[machine_.block()][step_ % 2][sender];
  }

  FUNCOL_DEVICE char* lane(int receiver, int sender, std::uint32_t step) const {
    const std::size_t index = (machine_.block() * 2 + step % 2) * job_.caller.size + sender;
    char* lanes = reinterpret_cast<char*>(job_.caller.headers[receiver] + 1);
    return lanes + index * job_.geometry.lane_bytes;
  }

  FUNCOL_DEVICE bool arrived(int peer) const {
    return machine_.acquire(flag(job_.caller.rank, peer).step) == step_;
  }

  // Reading the mailbox crosses the bus, so it is done only between bouts of spinning.
  FUNCOL_DEVICE bool spin_for(int peer) const {
    for (int spin = 0; spin < Machine::kSpins; ++spin) {
      if (arrived(peer)) return true;
    }
    return false;
  }

  FUNCOL_DEVICE bool wait_for(int peer) const {
    if (spin_for(peer)) return true;
    Mailbox& mailbox = *job_.caller.mailbox;
    const std::uint64_t start = machine_.nanoseconds();
    bool came = false, has_told = false;
    while (!came && machine_.load(own_.failed) == 0) {
      machine_.pause();
      const std::uint32_t gone = machine_.acquire(mailbox.gone);
      const std::uint64_t now = machine_.nanoseconds();
      const std::uint64_t waited = now > start ? now - start : 0;  // The clock can be set.
      // Asked after the mailbox: a peer may have arrived, finished and then left.
      came = spin_for(peer);
      if (!came && gone != 0 && (late() & gone) != 0) report(kPeerLost, late() & gone);
      if (!came && waited >= job_.caller.timeout_ns) report(kTimeout, late() | 1u << peer);
      if (waited >= kLongWaitMs * kMillisecond) {
        machine_.store(mailbox.waiting_in, job_.caller.number);
        machine_.store(mailbox.waited_ms[peer], static_cast<std::uint32_t>(waited / kMillisecond));
        has_told = true;
      }
    }
    if (has_told) machine_.store(mailbox.waited_ms[peer], 0);
    return came;
  }

  // The rank's own flag is another thread's to raise, so it never counts.
  FUNCOL_DEVICE std::uint32_t late() const {
    std::uint32_t peers = 0;
    for (int peer = 0; peer < job_.caller.size; ++peer) {
      if (peer != job_.caller.rank && !arrived(peer)) peers |= 1u << peer;
    }
    return peers;
  }

  // Ends the waits of all blocks. Only the first fault reaches the host.
  FUNCOL_DEVICE void report(Fault fault, std::uint32_t blamed) const {
    if (machine_.exchange(own_.failed, 1) != 0) return;
    Mailbox& mailbox = *job_.caller.mailbox;
    mailbox.blamed = blamed;
    mailbox.number = job_.caller.number;
    FUNCOL_NO_UNROLL
    for (std::size_t i = 0; i < kTextBytes; ++i) mailbox.text[i] = job_.caller.text[i];
    machine_.release(mailbox.fault, fault);
  }

  const Job& job_;
  const Machine& machine_;
  Header& own_;
  std::uint32_t step_ = 0;
};

}  // namespace
}  // namespace funcol::cuda
