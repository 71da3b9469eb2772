"""Gives each recipe a process, and the GPU in turn, with as many epochs as the time allows."""
import dataclasses, json, multiprocessing, os, sys, time, traceback
from pathlib import Path

HERE, START = Path(__file__).parent, time.time()
SMOKE = json.loads(os.environ.get("PAPER_SMOKE", "{}"))
NARROW = {"width": 64, "batch_size": 32, "learning_rate": 1e-3, "bf16": True}
# name, recipe, set, settings, epochs, most epochs (0: fixed), guessed cost of an epoch beside NCI1's, time is reserved
JOBS = [
    ("ptc", "short-ptc", "PTC", {}, 100, 0, 0.07, True),
    ("nci1", "short-nci1", "NCI1", {}, 30, 80, 1, True),
    ("proteins", "short-proteins", "PROTEINS", {}, 20, 40, 0.8, True),
    ("collab", "short-collab", "COLLAB", {}, 10, 30, 3.5, True),
    ("nci109", "short-nci109", "NCI109", {}, 30, 80, 1, True),
    ("ptc-narrow", "paper-ptc", "PTC", NARROW, 100, 0, 0.15, True),
    ("mlp", "short-nci1", "NCI1", {"preset": "mlp"}, 30, 80, 0.6, True),
    ("lin", "short-nci1", "NCI1", {"preset": "lin"}, 30, 80, 1.5, True),
    ("mp+lin", "short-nci1", "NCI1", {"preset": "mp+lin"}, 30, 80, 2, True),
    ("ptc-seed1", "short-ptc", "PTC", {"seed": 1}, 100, 0, 0.07, False),
    ("ptc-seed2", "short-ptc", "PTC", {"seed": 2}, 100, 0, 0.07, False),
    ("ptc-normalised", "short-proteins", "PTC", {}, 60, 0, 0.1, False),
]
if SMOKE:
    JOBS = [job for job in JOBS if job[0] in os.environ["PAPER_JOBS"].split()]
LIKE_NCI1 = ("nci109", "mlp", "lin", "mp+lin")


def log(*words):
    print(f"{time.time() - START:6.1f}", *words, flush=True)


def kernels_work():
    import torch
    try:
        from graphkiln.tools.folds.fused import DensePairs, FusedPairs
        mask = torch.arange(40, device="cuda") < torch.tensor([[40], [33], [1], [0]], device="cuda")
        x, dy = torch.randn(2, 4, 1600, 48, device="cuda").bfloat16()
        x, found = x.clone().requires_grad_(), []
        for kind in (DensePairs, FusedPairs):
            y = kind(x.unflatten(1, (40, 40)), mask).standardise(x, 1e-5)
            found.append((y.float(), torch.autograd.grad(y, x, dy.to(y.dtype))[0].float()))
        for a, b in zip(*found):
            torch.testing.assert_close(a, b, atol=0.05, rtol=0.05)
        return True
    except Exception:
        traceback.print_exc()
        return False


def worker(job, attempt, pipe, out):
    import numpy as np, torch
    from itertools import islice
    from graphkiln.tools.folds.training import Folds, _on
    from graphkiln.train.recipe import load_recipe

    name, recipe_name, data, changes = job[:4]
    recipe, gpu = load_recipe(recipe_name, changes | SMOKE), torch.cuda.is_available()
    how = {"replay": gpu and attempt == 0, "fused": gpu and attempt < 2 and kernels_work()}
    folds = Folds(recipe, HERE / "data" / f"{data}.zip", **how)
    folds._wait = wait = torch.cuda.synchronize if gpu else lambda: None
    steps = -(-len(folds.folds[0].splits.train) // recipe.train.batch_size)

    def some_steps(own, count):
        wait()
        for fold in own:
            fold.reset()
        wait()
        started = time.time()
        for _ in islice(zip(*(_on(f.stream, f.epoch(0, recipe.train)) for f in own)), count):
            pass
        wait()
        return time.time() - started

    def flat(tensors):
        return torch.cat([t.detach().flatten() for t in tensors])

    # A pass, as it will run, against the network's own forward in fp32.
    fold = folds.folds[0]
    some_steps([fold], 0)
    n, graphs = next(fold.data.passes(np.argsort(fold.data.sizes)[: fold.data.blank // 2][-16:]))
    fold.graphs[n].copy_(torch.from_numpy(graphs))
    fold.count.fill_(1)
    fold.passes[n, True]()
    logits = fold.network(*fold.data.gather(fold.graphs[n], n, torch.float32))
    loss = torch.nn.functional.cross_entropy(logits, fold.data.classes[fold.graphs[n]], reduction="sum")
    how["cosine"] = torch.cosine_similarity(flat(torch.autograd.grad(loss, fold.weights)), flat(fold.gradients), 0).item()
    how["logit_error"] = (logits - fold.logits[fold.graphs[n]]).abs().max().item()
    del logits, loss
    assert how["cosine"] > 0.5 or attempt == 2, how
    if gpu:  # Folds that run at once must not disturb each other.
        fold, found = folds.folds[4], []
        for own in ([fold], [fold], folds.folds):
            some_steps(own, 3)
            found.append(flat(fold.weights) - flat(fold.initial))
        assert found[0].norm() > 0
        how["again"], how["together"] = (((f - found[0]).norm() / found[0].norm()).item() for f in found[1:])
        if not how["together"] <= 0.1 + 2 * how["again"]:
            how["serial"] = True
            for fold in folds.folds:
                fold.stream = None
        how |= {"gb": round(torch.cuda.memory_reserved() / 1e9, 1), "device": torch.cuda.get_device_name()}
    pipe.send(how)

    while (epochs := pipe.recv()) is None:
        count = min(steps, 6)
        pipe.send(some_steps(folds.folds, count) / count * steps * 1.09 + 0.015)

    def write(entry):
        with open(Path(out, "paper.jsonl"), "a") as file:
            file.write(json.dumps({"name": name} | entry) + "\n")

    write({"recipe": recipe_name, "set": data, "settings": changes | {"epochs": epochs}, "how": how, "torch": torch.__version__})
    plain = folds.epochs

    def recorded(settings):
        for number, scores in enumerate(plain(settings), 1):
            write({"epoch": number, "scores": {k: [round(s[k], 6) for s in scores] for k in scores[0]}})
            yield scores

    folds.epochs = recorded
    result = dataclasses.asdict(folds.cross_validate(dataclasses.replace(recipe.train, epochs=epochs)))
    del result["histories"]
    write({"result": result})
    pipe.send({k: round(100 * result[k]["accuracy"], 1) for k in ("papers_measure", "honest")} | {"s": round(result["seconds"], 1)})
    os._exit(0)


def main(seconds, out):
    context, left = multiprocessing.get_context("spawn"), lambda: seconds - (time.time() - START)
    todo, live, attempts, cost, chosen = list(JOBS), {}, {}, {}, {}
    ready = set()

    def drop(job, retry):
        process, _ = live.pop(job[0])
        process.kill()
        ready.discard(job[0])
        attempts[job[0]] = attempts.get(job[0], 0) + 1
        if not retry or attempts[job[0]] > 2:
            todo.remove(job)

    def ask(job, message, limit):
        pipe = live[job[0]][1]
        pipe.send(message)
        if not pipe.poll(max(0, min(limit, left()))):
            raise EOFError("no answer in time")
        return pipe.recv()

    waiting = time.time()
    while todo and left() > 3:
        for job in todo[: 2 if SMOKE else 5]:
            if job[0] not in live:
                ours, theirs = context.Pipe()
                process = context.Process(target=worker, args=(job, attempts.get(job[0], 0), theirs, out), daemon=True)
                process.start()
                theirs.close()
                live[job[0]] = process, ours
        for job in list(todo):
            if job[0] in live and job[0] not in ready and live[job[0]][1].poll():
                try:
                    log(job[0], "ready", live[job[0]][1].recv())
                    ready.add(job[0])
                    cost[job[0]] = ask(job, None, 60)
                except (EOFError, OSError) as error:
                    log(job[0], "failed to prepare", repr(error))
                    drop(job, True)
        # The first that is ready; but the ablations take their epochs from NCI1, and extras come last.
        names = [j[0] for j in todo]
        patient = time.time() - waiting < 20
        job = next((j for j in todo if j[0] in ready and not (patient and (
            (j[0] in LIKE_NCI1 and "nci1" in names) or (not j[7] and todo[0][7])))), None)
        if job is None:
            time.sleep(0.05)
            continue
        name, epochs, most = job[0], job[4], job[5]
        try:
            cost[name] = ask(job, None, 60)
            unit = cost.get("nci1") or (cost[name] / job[6] if most else 1.5)
            need = {j[0]: j[4] * cost.get(j[0], unit * j[6]) for j in todo if j[7] or j is job}
            fixed = sum(need[j[0]] for j in todo if j[0] in need and not j[5])
            spare, fits = 0.95 * left() - 1.5 * len(need) - fixed, int(0.93 * (left() - 1) / cost[name])
            if most:
                share = epochs * max(0.5, spare / (sum(need.values()) - fixed))
                epochs = min(most, round(share))
                if name in LIKE_NCI1 and "nci1" in chosen and (chosen["nci1"] <= 1.3 * share or name == "mlp"):
                    epochs = chosen["nci1"]
            epochs = min(epochs, fits, 2 if SMOKE else epochs)
            if epochs < 1 or (not job[7] and epochs < job[4] and not SMOKE):
                log(name, "does not fit")
            else:
                chosen[name] = epochs
                log(name, f"{epochs} epochs of {cost[name]:.2f} s")
                log(name, "done", ask(job, epochs, 2 * epochs * cost[name] + 20))
            drop(job, False)
        except (EOFError, OSError) as error:
            log(name, "failed", repr(error))
            drop(job, name not in chosen)
        waiting = time.time()
    for process, _ in live.values():
        process.kill()
    log("end; not run:", [job[0] for job in todo])


if __name__ == "__main__":
    main(float(sys.argv[1]), sys.argv[2])
