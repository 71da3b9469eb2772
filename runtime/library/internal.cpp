// What graphkiln's Python calls, beside graphkiln.h. None of it is public. runtime/backends/native/library.py loads it.
#include "edge.h"
#include "model.h"

#define INTERNAL extern "C" GK_API

// The name of the k-th set of kernels that this CPU can run, or null.
INTERNAL const char* gk_internal_kernels(size_t k, bool* compiled) {
  const std::vector<Kernels> all = kernels_of_this_cpu();
  return k < all.size() ? (*compiled = all[k].open, all[k].name) : nullptr;
}

INTERNAL bool gk_internal_has_matrix_unit(const char* kernels) { return kernels_named(kernels).has_matrix_unit(); }

// A bundle's program.

INTERNAL int gk_internal_open_program(const char* kernels, const char* document, int64_t size, int threads,
                                      bool matrix_unit, Runner** runner) {
  return status_of([&] {
    *runner = kernels_named(kernels).open(Node::of({document, size}), {threads, matrix_unit, true}).release();
  });
}

INTERNAL void gk_internal_close_program(Runner* runner) { delete runner; }

INTERNAL void gk_internal_counts(const Runner* runner, int64_t* counts) {
  counts[0] = runner->batch, counts[1] = runner->work, counts[2] = runner->nanoseconds;
}

INTERNAL int gk_internal_run(Runner* runner, const Job* jobs, int64_t count, Watch::Ask ask, void* context) {
  Watch watch(ask, context);
  return status_of([&] { runner->run({jobs, count}, watch); });
}

INTERNAL int gk_internal_decode(Runner* runner, const float* llr, const float* messages, float* out, int64_t count) {
  return status_of([&] { runner->decode({llr, messages, out, count}); });
}

// A packed file.

// The text lasts until this thread's next such call.
INTERNAL int gk_internal_about(const char* path, const char** about) {
  static thread_local std::string text;
  return status_of(path, [&] { *about = (text = PackedFile(path).root["about"].text()).c_str(); });
}

INTERNAL int gk_internal_open_unchecked(const char* path, const gk_options* options, gk_model** model) {
  return status_of(path, [&] { *model = new gk_model(path, *options, Admission::NONE); });
}

// The document is a list of items. Their outputs must fill the room.
INTERNAL int gk_internal_answer(gk_model* model, const char* document, int64_t size, double* outputs, size_t room) {
  return status_of([&] {
    const Node root = Node::of({document, size});
    std::vector<const Node*> items;
    for (const Node& item : root.list()) items.push_back(&item);
    for (const std::vector<double>& own : StoredItems::answer(model->network, items))
      sound(own.size() <= room, "outputs"), outputs = std::copy(own.begin(), own.end(), outputs), room -= own.size();
    sound(!room, "outputs");
  });
}

// As gk_verify. It also writes each case's largest and mean error to `errors`.
INTERNAL int gk_internal_verify(gk_model* model, double* errors, size_t cases) {
  return status_of([&] {
    const Parity found = model->verify();
    sound(found.measured.size() == cases, "cases");
    for (const Parity::Measured& own : found.measured) errors = std::copy_n(own.begin(), 2, errors);
    if (!found.complaint.empty()) fail(GK_CHECK_FAILED, "%s", found.complaint.c_str());
  });
}
