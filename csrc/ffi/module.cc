// jax_sdpa._native. jax_sdpa/_native.pyi describes it.
#include <nanobind/nanobind.h>

#include "driver.h"
#include "handler.h"

namespace nb = nanobind;

NB_MODULE(_native, module) {
  module.def("handlers", [] {
    nb::dict handlers;
    handlers["jax_sdpa_launch_v1"] = nb::capsule(reinterpret_cast<void*>(jax_sdpa_launch_v1));
    return handlers;
  });
  module.def("driver_version", sdpa::driver::version);
  module.def("card", [](int ordinal) {
    sdpa::driver::Card card = sdpa::driver::card(ordinal);
    return nb::make_tuple(card.major, card.minor, card.multiprocessors, card.shared_bytes);
  });
}
