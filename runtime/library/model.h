// An open packed file, on the backend that may serve it.
#pragma once
#include <unistd.h>

#include "cpu.h"
#include "gpu/runner.h"
#include "parity.h"
#include "verdicts.h"

// What a backend must pass before it serves.
enum class Admission { FEW_CASES, ALL_CASES, NONE };

struct gk_model {
  Network network;
  gk_description description{};
  const int64_t members;  // An ensemble's size. The outputs are each member's in turn.
  const bool probabilities;
  const pid_t owner = getpid();
  std::atomic<bool> failed{false};

  gk_model(const char* path, const gk_options& options, Admission admission)
      : gk_model(std::make_unique<PackedFile>(path), path, options, admission) {}

  Parity verify() {
    const Document all({golden.data(), int64_t(golden.size())});
    Parity found(network, all.root);
    failed = !found.complaint.empty(), verdict->note(found.complaint);
    return found;
  }

 private:
  std::vector<char> golden;
  std::optional<Verdict> verdict;
  std::deque<std::string> texts;
  std::vector<const char*> output_names, input_names;

  gk_model(std::unique_ptr<PackedFile> file, const char* path, const gk_options& options, Admission admission)
      : network(file->root["task"]), members(file->root["members"].whole(1)),
        probabilities(file->root["probabilities"].truth()), golden(file->root["golden"].array<char>()) {
    describe(file->root);
    const std::string_view wanted = options.backend ? options.backend : "auto";
    REQUIRE(wanted == "auto" || wanted == "native-cpu" || wanted == "native-cuda",
            "a packed file runs on native-cpu or native-cuda, and not on '%.80s'", options.backend);
    REQUIRE(0 <= options.threads && options.threads <= 1024, "threads is %d, and must be from 0 to 1024",
            options.threads);
    const Document few(file->root["few"].array<char>());

    if (wanted == "native-cuda" || (wanted == "auto" && file->root["gpu_first"].truth())) try {
      open_gpu(*file, path, wanted == "auto");
      admit(few.root, admission);
      return;
    } catch (const Failure& failure) {
      if (wanted != "auto" || failure.status == GK_BAD_INPUT) throw;
      description.passed_over = keep(failure.message), failed = false;
    }
    const Kernels kernels = kernels_named(nullptr);
    network.runner = kernels.open(file->root["cpu"], {std::max(1, options.threads)});
    description.backend = "native-cpu", description.device = kernels.name;
    verdict.emplace(path, file->header, kernels.name);
    file.reset();  // Free the file's copy of the weights before the cases take working memory.
    admit(few.root, admission);
  }

  void open_gpu(const PackedFile& file, const char* path, bool automatic) {
    const std::vector<Node>& held = file.root["gpus"].list();
    if (held.empty())
      fail(GK_UNAVAILABLE,
           "it has no kernels for a GPU; run `graphkiln build --backend native-cuda` on its bundle, and pack it again");
    std::vector<Plans> all(held.begin(), held.end());
    const cuda::Driver driver;
    if (automatic && driver.is_stand_in())
      fail(GK_UNAVAILABLE, "the driver is the stand-in; to run on that, name the backend");
    const size_t k =
        std::find_if(all.begin(), all.end(), [&](const Plans& x) { return x.architecture == driver.architecture; }) -
        all.begin();
    if (k == all.size())
      fail(GK_UNAVAILABLE, "it has no kernels for this GPU; build its bundle with --arch sm_%d, and pack it again",
           driver.architecture);
    network.runner = std::make_unique<Gpu>(driver, std::move(all[k]), held[k]);
    description.backend = "native-cuda", description.device = keep(driver.name);
    verdict.emplace(path, file.header, driver.name);
  }

  void admit(const Node& few, Admission admission) {
    if (admission == Admission::NONE) return;
    const bool whole = admission == Admission::ALL_CASES;
    if (!whole) verdict->require_no_failure();
    if (const std::string complaint = (whole ? verify() : Parity(network, few)).complaint; !complaint.empty())
      fail(whole ? GK_CHECK_FAILED : GK_UNAVAILABLE, "%s answers golden cases wrongly on this kind of device (%s)",
           description.backend, complaint.c_str());
  }

  const char* keep(std::string_view text) { return texts.emplace_back(text).c_str(); }

  void describe(const Node& root) {
    for (const Node& name : root["output_names"].list()) output_names.push_back(keep(name.text()));
    for (const Node& name : root["input_names"].list()) input_names.push_back(keep(name.text()));
    gk_description& d = description;
    d.takes = network.takes(), d.task = keep(root["name"].text()), d.precision = keep(root["precision"].text());
    d.outputs = network.words ? network.words->bits : output_names.size(), d.inputs = input_names.size();
    d.output_names = network.words ? nullptr : output_names.data(), d.input_names = input_names.data();
    d.output_axes = network.graphs ? network.graphs->axes : bool(network.factors);
    d.json = keep(root["json"].text());

    const int64_t count = d.outputs;
    if (network.graphs) {
      const int64_t each = network.graphs->outputs() / members;
      sound(each * members == network.graphs->outputs() && count == (members > 1 ? 2 : 1) * each, "outputs");
      sound(members == 1 || !d.output_axes, "outputs");
    }
    sound(!network.factors || count == network.factors->classes, "outputs");
    sound(!network.tensors ||
              (d.outputs == network.tensors->outputs.size() && d.inputs == network.tensors->inputs.size()),
          "outputs");
  }
};
