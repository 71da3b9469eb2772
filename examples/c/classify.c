/* Prints each graph's class and logits:  classify MODEL.gk [BACKEND] < GRAPHS
 *
 * A graph is whole numbers: its nodes and its edges; each node's label; and each edge's two nodes and its label.
 * Where the model has no labels, they are 0. So this is a triangle:  3 3  0 0 2  0 1 1  1 2 1  2 0 1
 */
#include <graphkiln.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_NODES = 4096, MOST_EDGES = 65536, MOST_CLASSES = 1024 };

static int32_t node_labels[MOST_NODES], edges[2 * MOST_EDGES], edge_labels[MOST_EDGES];
static double logits[MOST_CLASSES];

static void require(int fine, int status, const char *message) {
  if (fine) return;
  fprintf(stderr, "error: %s\n", message);
  exit(status);
}

static void check(int status) { require(status == GK_OK, status, gk_error()); }

static int32_t number(void) {
  int32_t value = 0;
  require(scanf("%9" SCNd32, &value) == 1, GK_BAD_INPUT, "a graph is cut short, or holds what is no whole number");
  return value;
}

static gk_graph read_graph(void) {
  static gk_graph graph; /* What is not set here stays 0. */
  graph.num_nodes = (size_t)number();
  graph.num_edges = (size_t)number();
  require(graph.num_nodes <= MOST_NODES && graph.num_edges <= MOST_EDGES, GK_BAD_INPUT, "the graph is too large");
  for (size_t i = 0; i < graph.num_nodes; i++) node_labels[i] = number();
  for (size_t e = 0; e < graph.num_edges; e++) {
    edges[2 * e] = number();
    edges[2 * e + 1] = number();
    edge_labels[e] = number();
  }
  graph.edges = edges;
  graph.node_labels.numbers = node_labels;
  graph.edge_labels.numbers = edge_labels;
  return graph;
}

int main(int argc, char **argv) {
  require(argc == 2 || argc == 3, GK_BAD_INPUT, "usage: classify MODEL.gk [BACKEND] < GRAPHS");
  const gk_options options = {argv[2], 0, 0};
  gk_model *model;
  gk_description about;
  check(gk_open(argv[1], &options, &model));
  check(gk_describe(model, &about));
  require(!strcmp(about.task, "graph-classification"), GK_BAD_INPUT, "the model does not classify whole graphs");

  while (scanf(" ") != EOF && !feof(stdin)) {
    const gk_graph graph = read_graph();
    check(gk_predict_graphs(model, &graph, 1, logits, MOST_CLASSES));
    size_t best = 0;
    for (size_t k = 0; k < about.outputs; k++) best = logits[k] > logits[best] ? k : best;
    printf("class %s, logits", about.output_names[best]);
    for (size_t k = 0; k < about.outputs; k++) printf(" %.9g", logits[k]);
    printf("\n");
  }
  gk_close(model);
  return 0;
}
