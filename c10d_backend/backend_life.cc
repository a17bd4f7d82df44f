// What a Backend does besides collectives: starting, deriving groups and ending.

#include "c10d_backend/backend.h"

namespace optireduce::detail::pytorch {

Backend::Backend(std::unique_ptr<Rendezvous> rendezvous, const BackendOptions& options)
    : ForwardingBackend(rendezvous->rank(), rendezvous->size(), options.fallback),
      rendezvous_(std::move(rendezvous)),
      options_(options.communicator),
      spans_job_(options.spans_job),
      membership_(Membership::join(*rendezvous_, options_)) {}

bool Backend::supportsSplitting() const {
  return fallback_or_null() && fallback_or_null()->supportsSplitting();
}

c10::intrusive_ptr<c10d::Backend> Backend::split(const c10::intrusive_ptr<c10d::Store>& store,
                                                 const std::vector<int>& ranks,
                                                 const c10::intrusive_ptr<Options>& options) {
  const auto child = fallback("split").split(store, ranks, options);
  if (!child) return nullptr;  // This rank is not among `ranks`.
  return make_backend(store, child->getRank(), child->getSize(),
                      {.communicator = {options_.settings, options->timeout},
                       .spans_job = spans_job_ && child->getSize() == size_,
                       .fallback = child});
}

c10::intrusive_ptr<c10d::Backend> Backend::merge(const c10::intrusive_ptr<c10d::Store>& store,
                                                 const c10::intrusive_ptr<Options>& options,
                                                 const int& rank, const int& size) {
  return make_backend(store, rank, size,
                      {.communicator = {options_.settings, options->timeout},
                       .fallback = fallback("merge").merge(store, options, rank, size)});
}

void Backend::setTimeout(std::chrono::milliseconds timeout) {
  membership_->communicator().set_group_timeout(timeout);
  options_.group_timeout = timeout;
  if (const auto& other = fallback_or_null()) other->setTimeout(timeout);
}

void Backend::shutdown() {
  membership_->leave();
  if (const auto& other = fallback_or_null()) other->shutdown();
}

void Backend::abort() {
  membership_->abort();
  if (const auto& other = fallback_or_null()) other->abort();
}

}  // namespace optireduce::detail::pytorch
