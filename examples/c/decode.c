/* Prints whether each word was decoded, and its posterior LLRs:  decode MODEL.gk [BACKEND] < WORDS
 *
 * A word is log p(1)/p(0) for each of the code's bits. A bit is 1 where its posterior is above 0.
 */
#include <graphkiln.h>
#include <stdio.h>
#include <stdlib.h>

static void require(int fine, int status, const char *message) {
  if (fine) return;
  fprintf(stderr, "error: %s\n", message);
  exit(status);
}

static void check(int status) { require(status == GK_OK, status, gk_error()); }

int main(int argc, char **argv) {
  require(argc == 2 || argc == 3, GK_BAD_INPUT, "usage: decode MODEL.gk [BACKEND] < WORDS");
  const gk_options options = {argv[2], 0, 0};
  gk_model *model;
  gk_description about;
  check(gk_open(argv[1], &options, &model));
  check(gk_describe(model, &about));
  require(about.takes == GK_WORDS, GK_BAD_INPUT, "the model is no decoder");

  const size_t bits = about.outputs;
  float *llr = (float *)malloc(bits * sizeof *llr);
  require(llr != NULL, GK_BAD_INPUT, "out of memory");
  while (scanf(" ") != EOF && !feof(stdin)) {
    uint8_t is_codeword;
    for (size_t i = 0; i < bits; i++)
      require(scanf("%f", &llr[i]) == 1, GK_BAD_INPUT, "a word is cut short, or holds what is no number");
    check(gk_decode(model, llr, 1, llr, &is_codeword));
    printf("%s", is_codeword ? "decoded" : "failed");
    for (size_t i = 0; i < bits; i++) printf(" %.9g", llr[i]);
    printf("\n");
  }
  free(llr);
  gk_close(model);
  return 0;
}
