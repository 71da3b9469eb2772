/* Times libgraphkiln for from_c.py:  from_c MODEL.gk ITEMS THREADS BATCH
 *
 * ITEMS holds words as float32; or graphs as int32, each with its nodes, its edges, its labels and its edges' ends.
 * It prints the seconds to the first answer, the peak kilobytes by then, and each item's seconds in the best pass.
 */
#define _POSIX_C_SOURCE 200809L
#include <graphkiln.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { PASSES = 7, MOST_GRAPHS = 10000, MOST_OUTPUTS = 1 << 20 };

static gk_graph graphs[MOST_GRAPHS];
static double outputs[MOST_OUTPUTS];

static double now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec + 1e-9 * t.tv_nsec;
}

static void check(int status) {
  if (status) fprintf(stderr, "%s\n", gk_error()), exit(status);
}

static long peak_kilobytes(void) {
  FILE *status = fopen("/proc/self/status", "r");
  char line[200];
  long peak = -1;
  while (fgets(line, sizeof line, status)) sscanf(line, "VmHWM: %ld", &peak);
  return fclose(status), peak;
}

static void answer(gk_model *model, const gk_description *about, const void *items, size_t first, size_t count) {
  uint8_t *flags = (uint8_t *)(outputs + MOST_OUTPUTS / 2);
  if (about->takes == GK_GRAPHS) check(gk_predict_graphs(model, graphs + first, count, outputs, MOST_OUTPUTS));
  else check(gk_decode(model, (const float *)items + first * about->outputs, count, (float *)outputs, flags));
}

int main(int argc, char **argv) {
  FILE *file = argc == 5 ? fopen(argv[2], "rb") : NULL;
  if (!file || fseek(file, 0, SEEK_END)) return 2;
  const size_t words = ftell(file) / 4, batch = atoi(argv[4]);
  int32_t *items = malloc(4 * words);
  if (fseek(file, 0, SEEK_SET) || fread(items, 4, words, file) != words) return 2;

  const double started = now();
  const gk_options options = {"native-cpu", atoi(argv[3]), 0};
  gk_model *model;
  gk_description about;
  check(gk_open(argv[1], &options, &model)), check(gk_describe(model, &about));
  size_t count = about.takes == GK_WORDS ? words / about.outputs : 0;
  for (const int32_t *next = items; about.takes == GK_GRAPHS && next < items + words; next += 2 + next[0] + 2 * next[1])
    graphs[count++] = (gk_graph){next[0], next[1], next + 2 + next[0], .node_labels.numbers = next + 2};
  answer(model, &about, items, 0, 1);
  printf("%g", now() - started), printf(" %ld", peak_kilobytes());

  double best = 1e9;
  for (int pass = 0; pass < PASSES; pass++) {
    const double before = now();
    for (size_t k = 0; k < count; k += batch) answer(model, &about, items, k, count - k < batch ? count - k : batch);
    const double seconds = now() - before;
    best = seconds < best ? seconds : best;
  }
  printf(" %g\n", best / count);
  return gk_close(model), 0;
}
