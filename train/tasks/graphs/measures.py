"""The measures by which chemists compare models. Each takes the truth and the answers, without blanks."""

import math

import numpy as np


def regression_measures(truth: np.ndarray, answers: np.ndarray) -> dict[str, float]:
    squared, variance = float(np.mean((answers - truth) ** 2)), float(np.var(truth))
    r2 = 1 - squared / variance if variance else math.nan
    return {"rmse": math.sqrt(squared), "mae": float(np.abs(answers - truth).mean()), "r2": r2}


def assay_measures(truth: np.ndarray, answers: np.ndarray) -> dict[str, float]:
    """PR-AUC is the average precision. Neither area exists unless there are both positives and negatives."""
    areas = {"roc_auc": math.nan, "pr_auc": math.nan}
    if 0 < truth.sum() < len(truth):
        false, true = roc_counts(truth, answers)
        roc_auc = np.diff(false) @ (true[1:] + true[:-1]) / (2 * true[-1] * false[-1])
        pr_auc = np.diff(true) @ (true[1:] / (true + false)[1:]) / true[-1]
        areas = {"roc_auc": float(roc_auc), "pr_auc": float(pr_auc)}
    return areas | {"positive_share": float(truth.mean())}


def roc_counts(truth: np.ndarray, answers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The false and the true positives, from none, as the threshold falls past each distinct answer."""
    _, level = np.unique(-answers, return_inverse=True)
    false, true = (np.cumsum([0, *np.bincount(level, weights)]) for weights in (1 - truth, truth))
    return false, true


def rank_correlation(a: np.ndarray, b: np.ndarray) -> float:
    """Spearman's correlation. NaN if either input is constant."""
    from scipy.stats import spearmanr

    return float(spearmanr(a, b).statistic) if np.ptp(a) and np.ptp(b) else math.nan
