# edgeR's quasi-likelihood test of many tables: Rscript _edger.R FOLDER.
# FOLDER/jobs.csv has a row for each sample of each job: job, table, column, donor, treated, paired and robust
# (0 or 1), and filter: whether filterByExpr is given the "design" or the "group".
# Each table is a CSV file of genes by samples. Results go to FOLDER/results.csv, and the seconds to standard output.
suppressMessages(library(edgeR))
setwd(commandArgs(TRUE)[1])
jobs <- read.csv("jobs.csv")
tables <- sapply(unique(jobs$table), function(name) as.matrix(read.csv(name, header = FALSE)), simplify = FALSE)

test <- function(job) {
  design <- if (job$paired[1]) model.matrix(~ factor(donor) + treated, job) else model.matrix(~treated, job)
  y <- DGEList(tables[[job$table[1]]][, job$column + 1])
  kept <- if (job$filter[1] == "design") filterByExpr(y, design) else filterByExpr(y, group = job$treated)
  y <- estimateDisp(calcNormFactors(y[kept, , keep.lib.sizes = FALSE]), design, tagwise = FALSE)
  found <- glmQLFTest(glmQLFit(y, design, robust = job$robust[1] == 1))$table
  data.frame(job = job$job[1], gene = which(kept) - 1, log2fc = found$logFC, pvalue = found$PValue)
}

seconds <- system.time(results <- lapply(split(jobs, jobs$job), test))
write.csv(do.call(rbind, results), "results.csv", row.names = FALSE)
cat(seconds[["user.self"]] + seconds[["sys.self"]])
