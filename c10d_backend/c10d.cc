#include "optireduce/c10d.h"

#include "c10d_backend/backend.h"
#include "c10d_backend/call_work.h"
#include "c10d_backend/store_rendezvous.h"

namespace optireduce {

c10::intrusive_ptr<c10d::Backend> make_backend(const c10::intrusive_ptr<c10d::Store>& store,
                                               int rank, int size, const BackendOptions& options) {
  return c10::make_intrusive<detail::pytorch::Backend>(
      std::make_unique<detail::pytorch::StoreRendezvous>(store, rank, size), options);
}

CallReport report(c10d::Work& work) {
  work.wait();
  const auto* ours = dynamic_cast<const detail::pytorch::CallWork*>(&work);
  return ours ? ours->call()->report() : CallReport{};
}

}  // namespace optireduce
